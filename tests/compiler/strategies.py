"""Small networks with every kind of block, at odd widths."""

import timm
import torch
from hypothesis import strategies as st

from lit_shift.functional.moves import DIRECTIONS
from lit_shift.models.addressnet import SlidingBlock, shuffle_block
from lit_shift.models.blocks import AddressBlock
from lit_shift.models.mobilenet import address_block
from lit_shift.models.shiftresnet import ShiftBlock, padded_block


@st.composite
def networks(draw):
    """Headless, so that a single wrong pixel shows."""
    kinds = [AddressBlock] * 3 + [
        SlidingBlock,
        shuffle_block,
        padded_block,
        address_block,
        ShiftBlock,
    ]
    block, groups = draw(st.sampled_from(kinds)), draw(st.integers(1, 3))
    directions = draw(st.lists(st.sampled_from(sorted(DIRECTIONS)), min_size=1, max_size=3))
    unit = {address_block: 4, SlidingBlock: 6 * groups}.get(block, groups * draw(st.integers(1, 2)))
    first, wider = (unit * draw(st.integers(1, 3)) for _ in range(2))
    last = min(first + wider, 2 * first) if block is SlidingBlock else first + wider
    expansion = len(directions) * (2 if groups > 1 else 1)
    stages = [[first, 2, 1, expansion, expansion]]
    stages += [[last, 2, draw(st.integers(1, 2)), expansion, expansion]]
    options = {"stages": stages, "stem_width": first, "stem_stride": draw(st.integers(1, 2))}
    options |= {"in_chans": draw(st.integers(1, 3)), "num_classes": 0, "global_pool": ""}
    torch.manual_seed(0)
    if block is address_block:
        return timm.create_model("address_mobilenet_025", **options)
    if block is ShiftBlock:  # nine directions take at least nine channels
        options["stages"] = [[*stage[:3], 9, 10] for stage in stages]
        return timm.create_model("shiftresnet_20", **options)
    options |= {"block": block, "groups": groups, "directions": directions}
    options["output_relu"] = draw(st.booleans())
    return timm.create_model("addressnet_20", **options)
