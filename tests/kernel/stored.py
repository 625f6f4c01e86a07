"""Reading what a test's searches have stored."""

import json

from smarttune.store.winner import Winner


def latest_winner(store):
    found = (Winner.from_json(json.loads(path.read_text())) for path in store.rglob("*.winner.json"))
    return max(found, key=lambda winner: winner.published)
