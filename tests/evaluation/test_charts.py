from xml.etree import ElementTree

import numpy as np

from tempreg.evaluation.charts import Chart, ChartAxis, Marker, Series, order_by_cluster


def test_svg_is_deterministic_and_keeps_markup_and_formulas_as_text():
    text = r"_<script>$\oops{$ & 漢"
    series = Series(f"{text} 1", "vote", [0, 1, 2], [0.5, np.nan, 1])
    marker = Marker(f"{text} 2", f"{text} 3", 1, 0.5, 0.1, is_highlighted=True)
    x_axis = ChartAxis("", tick_names=[f"{text} 4", "b", "c"])
    chart = Chart(x_axis, ChartAxis("y", "fraction"), [series], [marker])
    svg = chart.render_svg()
    assert {f"{text} {number}" for number in range(1, 5)} <= set(ElementTree.XML(svg).itertext())
    assert svg == chart.render_svg()


def test_heatmap_orders_trusted_sources_first_and_clusters_colluders():
    groups = np.array([1, 0, 2, 0, 1, 0, 2])
    distances = np.where(groups[:, None] == groups, 0, np.inf)
    ordered = groups[order_by_cluster(distances, groups == 0)].tolist()
    assert ordered in ([0, 0, 0, 1, 1, 2, 2], [0, 0, 0, 2, 2, 1, 1])
