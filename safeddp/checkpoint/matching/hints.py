"""Saying why tensors do not load, and which option would mend that."""

from collections.abc import Mapping

from safeddp.checkpoint.matching import keys


def explain(
    left: list[str], weights: Mapping[str, object], wanted: Mapping[str, keys.Shape], spare: Mapping[str, object]
) -> str:
    lines, renames = [], {}
    for name in left[:8]:
        if name in weights:
            shape = keys.shape_of(weights[name])
            found = f"a {type(weights[name]).__name__}" if shape is None else list(shape)
            lines.append(f"  {name}: {found} in the file, {list(wanted[name] or ())} in the model")
        elif near := keys.nearest(name, spare):
            lines.append(f"  {name}: not in the file, whose nearest is {near}")
            renames.update(keys.renaming(near, name))
        else:
            lines.append(f"  {name}: not in the file")
    for old, new in list(renames.items()):  # a bias may fit where its weight does not
        moved = {key.replace(old, new): keys.shape_of(each) for key, each in spare.items() if old in key}
        if not all(keys.fits(shape, wanted.get(name)) for name, shape in moved.items()):
            del renames[old]
    if len(left) > 8:
        lines.append(f"  and {len(left) - 8} more")
    if renames:
        lines.append(f"If those are the same tensors, pass rename={renames}.")
    return "\n".join(lines)


def patterns_for(left: list[str], loaded: list[str]) -> list[str]:
    """Return the shortest patterns that cover what is left and nothing that loads."""
    taken = {name.rsplit(".", cut)[0] for name in loaded for cut in range(name.count(".") + 1)}
    stems = (
        next(stem for cut in range(name.count("."), -1, -1) if (stem := name.rsplit(".", cut)[0]) not in taken)
        for name in left
    )
    whole = set(left)
    return list(dict.fromkeys(stem if stem in whole else f"{stem}.*" for stem in stems))
