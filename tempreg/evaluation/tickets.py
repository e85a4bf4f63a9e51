"""A generated stream of support tickets, for the demo and for trying things out."""

import numpy as np
import pandas as pd

from tempreg.settings.dataset import PeriodUnit

# Each team's topics in order of drift: the most frequent one moves from the first to the last.
_TOPICS = {
    "account": (
        "I forgot my password and the reset link has expired",
        "I am locked out after too many sign-in attempts",
        "please change the email address on my profile",
        "how do I add a colleague as an administrator",
        "I want to close my account and erase my details",
        "the two-factor code never reaches my phone",
        "single sign-on sends me back to the login page",
        "my passkey is not recognised on a new laptop",
    ),
    "billing": (
        "you have not cashed the cheque that I sent",
        "my invoice shows the wrong VAT number",
        "I was charged twice this month",
        "my card was declined but the money left my bank",
        "the refund I was promised has not been paid",
        "the discount code was not taken off the total",
        "my subscription renewed at a higher price",
        "the second instalment was collected too early",
    ),
    "returns": (
        "I need a printed form to send this back",
        "the size is wrong and I would like an exchange",
        "the box was crushed and the item is cracked",
        "I was sent a different colour from the one I chose",
        "I changed my mind and want to return it unopened",
        "it broke after a week, is that under warranty",
        "can I bring it back to one of your shops",
        "how do I trade in the old model",
    ),
    "shipping": (
        "the postman left a card but no parcel",
        "my order is a week late",
        "the tracking number has not moved for days",
        "please deliver to my office instead",
        "it is marked as delivered but nothing came",
        "my package is being held at customs",
        "the courier missed the same-day slot",
        "the pickup locker will not open",
    ),
    "technical": (
        "the desktop installer stops halfway",
        "the page stays blank in my browser",
        "exporting a report gives error 500",
        "search takes a minute to load",
        "the app crashes whenever I open the camera",
        "my files no longer sync between devices",
        "the API times out on every request",
        "the voice assistant freezes since the update",
    ),
}
_OPENINGS = ("", "", "Hello, ", "Hi team, ", "Urgent: ", "Good morning, ", "Once again, ", "Help, ")
_CLOSINGS = (".", ".", "!", ". Thanks.", ". Please advise.", ". Who can help?", ". Any news?")
_VENDORS = ("alder", "birch", "cedar", "elm", "fir", "hazel", "larch", "maple", "oak", "pine")
_FREQUENCIES = {"hour": "h", "day": "D", "week": "W", "month": "M", "quarter": "Q", "year": "Y"}


def generate_tickets(
    periods: int = 24,
    rows_per_period: int = 200,
    seed: int = 0,
    *,
    vendors: int = 5,
    unit: PeriodUnit = "month",
    start: str = "2023-01-02",
    noise: float = 0.05,
) -> pd.DataFrame:
    """Generate tickets whose topics, and the teams' shares of them, drift over time.

    Parameters
    ----------
    periods, rows_per_period
        The length of the stream. More periods leave the earlier ones as they were.
    seed
        The same seed gives the same tickets.
    vendors
        How many vendors label the tickets, all equally well.
    unit, start
        The length of a period, and a date in the first.
    noise
        The fraction of tickets that are labelled with a random team.

    Returns
    -------
    DataFrame
        Columns ``date`` (ISO text), ``vendor``, ``text`` and ``team``, oldest first.
    """
    vendor_names = np.array(
        [*_VENDORS, *(f"vendor-{n + 1}" for n in range(len(_VENDORS), vendors))]
    )
    first_period = pd.Period(start, _FREQUENCIES[unit])
    frames = []
    for period_index in range(periods):
        rng = np.random.default_rng([seed, period_index])
        begin = (first_period + period_index).start_time
        end = (first_period + period_index + 1).start_time
        seconds = np.sort(rng.integers(int((end - begin).total_seconds()), size=rows_per_period))
        times = np.datetime64(begin, "s") + seconds.astype("m8[s]")
        texts, teams = _generate_period(rng, rows_per_period, period_index, noise)
        columns = {
            "date": np.datetime_as_string(times, "s" if unit == "hour" else "D"),
            "vendor": vendor_names[rng.permutation(rows_per_period) % vendors],
            "text": texts,
            "team": teams,
        }
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)


def _generate_period(
    rng: np.random.Generator, row_count: int, period_index: int, noise: float
) -> tuple[list[str], list[str]]:
    teams = list(_TOPICS)
    topics = np.array(list(_TOPICS.values()))
    team_weights = 3 + np.sin(2 * np.pi * (period_index / 12 + np.arange(len(teams)) / len(teams)))
    team = rng.choice(len(teams), row_count, p=team_weights / team_weights.sum())
    peak_topic = (topics.shape[1] - 1) * period_index / (period_index + 12)
    topic_weights = np.exp(-(((np.arange(topics.shape[1]) - peak_topic) / 3) ** 2))
    topic = rng.choice(topics.shape[1], row_count, p=topic_weights / topic_weights.sum())
    # Some customers raise a second topic, which makes their tickets hard to classify.
    has_second_topic = rng.random(row_count) < 0.15
    second_topics = np.where(has_second_topic, rng.choice(topics.ravel(), row_count), "")
    texts = []
    for opening, first_topic, second_topic, order_number, closing in zip(
        rng.choice(_OPENINGS, row_count),
        topics[team, topic],
        second_topics,
        rng.integers(10_000, 100_000, row_count),
        rng.choice(_CLOSINGS, row_count),
        strict=True,
    ):
        body = f"{first_topic}, and also {second_topic}" if second_topic else first_topic
        text = f"{opening}{body} (ref {order_number}){closing}"
        texts.append(text[0].upper() + text[1:])
    label = np.where(rng.random(row_count) < noise, rng.integers(len(teams), size=row_count), team)
    return texts, [teams[index] for index in label]
