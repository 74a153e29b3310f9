"""Rounds a model by a plan, block by block, into a journal. The model itself stays float."""

from hf_mixq.stages.rounding.embeddings import round_embeddings
from hf_mixq.stages.rounding.results import RoundedModel, Rounded
from hf_mixq.stages.rounding.rounders.rtn import Rounder
from hf_mixq.utils.devices import cuda_precision
from hf_mixq.utils.progress import track


def round_model(rounder: Rounder, journal: RoundedModel) -> None:
    """Passes over what the journal already holds."""
    structure, group = rounder.structure, rounder.group
    finished = {part for part in structure.by_block if all(group.gather(journal.has(part)))}
    if None not in finished:
        journal.write(None, round_embeddings(rounder))
    if finished.issuperset(range(structure.depth)):
        return
    rounder.begin(journal.read(None))
    last = max(layer.block or 0 for layer in structure.layers if layer.name in rounder.schemes)
    for index in track(range(structure.depth), "Rounding"):
        if index > last:
            journal.write(index, Rounded())
        elif index in finished:
            with cuda_precision("tf32"):
                rounder.skip_block(index, journal.read(index))
        else:
            journal.write(index, round_block(rounder, index))


@cuda_precision("tf32")
def round_block(rounder: Rounder, index: int) -> Rounded:
    runner, rounded = rounder.runner, Rounded()
    layers = [layer for layer in runner.structure.by_block[index] if layer.name in rounder.schemes]
    block = runner.open(index)
    rounded.vectors.update(rounder.transform(index, block))
    for stack, matrix in rounder.round_block(index, block, layers):
        rounded.add(stack, matrix.to(runner.devices[index]), runner.weight(block, stack))
    return rounded
