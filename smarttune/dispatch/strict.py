"""The errors of strict mode, and the reasons why a bundle has no binary for a launch."""

import glob
from collections.abc import Iterator, Sequence
from typing import Any

from smarttune.core.config import different_names, format_config
from smarttune.core.errors import StrictModeError, printable
from smarttune.core.modes import say_mode
from smarttune.dispatch.lookup import Lookup, Pick
from smarttune.engine.events import NEW_KEY, why_not_current
from smarttune.engine.session import SESSION
from smarttune.search.prediction import MAX_KNOWN_SHAPES
from smarttune.store.bundles import Bundle
from smarttune.store.records import RecordedLaunch
from smarttune.store.winner import Winner
from smarttune.store.winners import stored_winners

_ADVICE = "Make this call once in the mode tune, and export again"


def refuse_to_guess(lookup: Lookup, misfits: Sequence[Winner]) -> Iterator[Pick]:
    """The picks of strict mode for a key without a winner. Only launches that no winner could exist for get any."""
    if not lookup.may_guess or lookup.launches_nothing:
        yield from (Pick(config, "fallback") for config in lookup.fallbacks())
        return
    key = format_config(lookup.key.key)
    reason = "its winner does not fit this call, or was found wrong" if misfits else _why_no_winner(lookup)
    raise refusal(f"{lookup.name} has no winner for ({key}): {reason}")


def refusal(problem: str) -> StrictModeError:
    return StrictModeError(printable(f"{say_mode('strict')}, and {problem}. {_ADVICE}."))


def _why_no_winner(lookup: Lookup) -> str:
    store = SESSION.store
    key = lookup.key
    is_exported = lookup.reads_only_exports
    if not is_exported or store.exported_of_same_name(key):
        reason = why_not_current(
            store,
            key,
            lookup.config_set.digest,
            lookup.search_name,
            lookup.why_stale,
            "default",
            only_exports=is_exported,
        )
        if reason != NEW_KEY:
            return reason
    near = store.nearby_winners(key, {}, MAX_KNOWN_SHAPES, only_exports=is_exported)
    if not near:
        others = store.exported_winners() if is_exported else stored_winners(glob.escape(key.kernel))
        near = [winner for winner in others if winner.kernel == key.kernel]
    if not near:
        return f"{'the exports have' if is_exported else 'the store has'} none of this kernel"
    nearest = min(near, key=lambda winner: (winner.mismatch(key), len(different_names(key.key, winner.key))))
    names = different_names(key.key, nearest.key)
    causes = [f"{name} is {key.key.get(name)}, and the nearest winner has {nearest.key.get(name)}" for name in names]
    if mismatch := nearest.mismatch(key):
        causes.append(f"its winners were tuned with {mismatch}")
    return "; ".join(causes)


def why_no_binary(launch: RecordedLaunch, known: Sequence[RecordedLaunch]) -> str:
    """How the launch differs from the most similar of those that are `known` to have had a binary."""
    if reason := why_not_for_here(launch, SESSION.store.bundles()):
        return reason
    bundled = [binary.launch for bundle in SESSION.store.bundles() for binary in bundle.binaries]
    alike = [each for each in [*bundled, *known] if each.kernel == launch.kernel]
    if not alike:
        return "no bundle or record has this kernel"
    causes, nearest = min(((_causes(launch, each), each) for each in alike), key=lambda pair: len(pair[0]))
    if causes:
        return "; ".join(causes)
    if nearest in bundled:
        return "its source, or a value that it reads, has changed since the bundle was written"
    return "this launch is known, but neither a bundle nor Triton's cache has its binary"


def why_not_for_here(launch: RecordedLaunch, bundles: Sequence[Bundle]) -> str:
    """Why none of the bundles can serve this process, or nothing if one can."""
    places = {(each.launch.compiler, each.launch.target): bundle for bundle in bundles for each in bundle.binaries}
    if not places or (launch.compiler, launch.target) in places:
        return ""
    (compiler, target), bundle = next(iter(places.items()))
    causes = {
        f"another Triton, {compiler}, and this is {launch.compiler}": compiler != launch.compiler,
        f"another GPU, {target}, and this is {launch.target}": target != launch.target,
    }
    return f"{bundle.path} is for " + "; and for ".join(cause for cause, applies in causes.items() if applies)


def _causes(launch: RecordedLaunch, other: RecordedLaunch) -> list[str]:
    ours, theirs = (
        {name: ["constexpr", value] for name, value in each.options.items()} | dict(each.arguments)
        for each in (launch, other)
    )
    return [
        f"{name} is {_in_words(ours.get(name))}, and the nearest binary has {_in_words(theirs.get(name))}"
        for name in different_names(ours, theirs)
    ]


def _in_words(argument: Any) -> str:
    match argument:
        case None:
            return "its default"
        case ["constexpr", {"digest": digest}]:
            return f"the value with the digest {digest}"
        case ["constexpr", {"dtype": value} | {"constexpr": value} | {"tuple": value} | value]:
            return str(value)
        case ["tuple", list(items), *_]:
            return f"({', '.join(map(_in_words, items))})"
        case [str(kind), flags] if kind.startswith("*"):
            return f"{'an aligned' if 'D' in str(flags) else 'an unaligned'} tensor of {kind[1:]}"
        case [kind, str(flags)]:
            return f"an {kind} that is {'a' if 'D' in flags else 'no'} multiple of 16"
    return f"of type {argument[0]}"
