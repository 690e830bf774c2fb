"""Where a trainer starts: at its folder's checkpoint, at another run's weights, or from scratch."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

from ..config.settings import Config
from ..distributed.group import Group
from ..engine.dispatch.plan import Plan
from ..errors import RunError, SettingError
from ..models.spec import RunSpec
from ..models.state import AVERAGE, DISCRIMINATORS, GENERATOR, State, initial_state
from ..runs.checkpoint import checkpoint_at, read_checkpoint
from ..runs.folder import RunFolder
from ..runs.resuming import other_shape, saved_config

Place = str | PathLike[str] | None


def checked_source(init_from: Place) -> str | None:
    """The path as a run's folder records it."""
    if not isinstance(init_from, str | PathLike | None):
        raise SettingError(f"init_from must be a run's folder or a checkpoint; got {type(init_from).__name__}")
    return None if init_from is None else str(Path(init_from).expanduser().resolve())


def default_config(out: Place, init_from: Place) -> Config:
    """That of the run to resume, or else of the run to start from, whose schedule was for its own steps."""
    saved = saved_config(out, least_steps=1 if init_from else 0)  # `init_from` begins a failed start again
    if saved or init_from is None:
        return saved or Config()
    spec = read_checkpoint(checkpoint_at(init_from)).spec
    size = spec.config.image_size or (spec.size if spec.generator is None else None)  # New data are fitted to it.
    return replace(spec.config, image_size=size, schedule=None)


def starting_state(
    folder: RunFolder | None, spec: RunSpec, init_from: str | None, as_saved: bool, plan: Plan | None, group: Group
) -> State:
    """Rank 0 finds the state, and every rank gets it. `as_saved` is true if no config was given."""
    state, record = None, None
    with group.together():
        if folder and (saved := folder.saved(init_from, as_saved)):
            state, record = saved.state, saved.plan
        elif group.leads:
            state = initial_state(spec)
            if init_from:
                _take_weights(state, spec, init_from)
            if folder:
                folder.start_with(state)
                folder.remember(init_from=init_from)
    state, record = group.broadcast((state, record))
    if plan:
        plan.follow(record or {})
        plan.of_all_ranks = group.all_gather
    assert state
    return state


def _take_weights(state: State, spec: RunSpec, source: str) -> None:
    """Fill a new state with the generator and the discriminators that both runs have. All else starts afresh."""
    saved_spec, _, saved, *_ = read_checkpoint(checkpoint_at(source))
    both = tuple(_networks_in(state) & _networks_in(saved))
    ours, theirs = ({k: tuple(t.shape) for k, t in each.items() if k.startswith(both)} for each in (state, saved))
    for name in ours | theirs:
        if theirs.get(name) != ours.get(name):
            why = other_shape(saved_spec, spec) or "their sizes and the number of classes must match"
            raise RunError(
                f"the networks of {source} do not fit: {name} is {theirs.get(name, 'missing')} there and "
                f"{ours.get(name, 'missing')} here; {why}"
            )
    for name in ours:
        state[name] = saved[name].to(state[name].dtype)
        if AVERAGE + name in state:
            state[AVERAGE + name] = saved.get(AVERAGE + name, saved[name]).to(state[name].dtype, copy=True)


def _networks_in(state: State) -> set[str]:
    """The prefixes of their tensors' names."""
    indices = {name.split(".")[1] for name in state if name.startswith(DISCRIMINATORS)}
    return {GENERATOR} | {f"{DISCRIMINATORS}{index}." for index in indices}
