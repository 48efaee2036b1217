import pandas as pd
import pytest

from ctrlr.config.preparing import SynthOptions
from ctrlr.workflows.synth_events import event_logs

DAY = 86_400
END = 1_736_121_600 + 12 * DAY


@pytest.fixture(scope="session")
def events(tmp_path_factory):
    """A synthetic log with its final labels and their delays, and the path of its ads."""
    logs = {x: pd.DataFrame(own) for x, own in event_logs(SynthOptions(rows=60_000), 999).items()}
    log = logs["impressions"].set_index("request")
    for name in ("click", "sale"):
        first = logs[f"{name}s"].groupby("request").first()
        log[name], log[f"{name}_delay"] = log.index.isin(first.index) * 1, first.time - log.time
    log["amount"] = first.amount
    logs["ads"].to_csv(ads := tmp_path_factory.mktemp("events") / "ads.csv", index=False)
    return log.reset_index(drop=True), ads
