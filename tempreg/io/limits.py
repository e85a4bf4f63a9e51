"""Limits on files and cells."""

MAX_NAME_LENGTH = 1_000
"""Characters in a label or a source."""
MAX_LINE_BYTES = 16 << 20
"""Bytes in a row of delimited text, or in a line of JSON Lines or of a list of ids."""
MAX_COLUMNS = 50_000
"""Columns of delimited text."""
MAX_EXPANSION = 200
"""Rows from one record, and unpacked bytes from a compressed byte beyond the free bytes."""
FREE_EXPANSION_BYTES = 8 << 20
"""Bytes that any compressed file may unpack to."""
MAX_SHEET_CELLS = 20_000_000
"""Cells from A1 to the last row and column of a sheet, empty ones included."""
MAX_SHEET_BYTES = 512 << 20
"""Bytes of text in a workbook, counting a shared string once for each cell that uses it."""
