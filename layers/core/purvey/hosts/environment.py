"""What every host takes from its environment: the clock and the markets' settings."""

import time
from collections.abc import Mapping

RELAY_BASE_URL = "https://relay.newbeeai.online"


class SystemClock:
    now = staticmethod(time.time)

    def sleep(self, seconds: float) -> None:
        time.sleep(max(0, seconds))


def parse_callback_hosts(environ: Mapping[str, str]) -> frozenset[str]:
    hosts = environ.get("SLASHX_CALLBACK_HOSTS", "").replace("，", ",").replace(",", " ")
    return frozenset(hosts.lower().split())
