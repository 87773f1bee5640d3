"""The kernels' constants, from the header beside this file. They need no CUDA module."""

import re
from importlib import resources

_HEADER = resources.files("jax_ep._core").joinpath("constants.h").read_text()
_VALUES = {name: int(value) for name, value in re.findall(r"\b(k\w+) = (\d+);", _HEADER)}

MAX_NODE_RANKS = _VALUES["kMaxNodeRanks"]
MAX_TOP_K = _VALUES["kMaxTopK"]

VECTOR_BYTES = _VALUES["kVectorBytes"]
LINE_BYTES = _VALUES["kLineBytes"]
MAX_SLOT_BYTES = _VALUES["kMaxSlotBytes"]
MAX_FIELDS = _VALUES["kMaxFields"]
SCALE_BLOCK = _VALUES["kScaleBlock"]
COLUMNS_PER_TERM = _VALUES["kColumnsPerTerm"]
BOX_LINES = _VALUES["kBoxLines"]
MAX_LAYER_PARTS = _VALUES["kMaxLayerParts"]

MIN_PIPE_SLOTS = _VALUES["kMinPipeSlots"]
MAX_ROUND_TOKENS = _VALUES["kMaxRoundTokens"]
ROW_SETS = _VALUES["kRowSets"]
CONTROL_SETS = _VALUES["kControlSets"]

RECEIPT_BYTES = _VALUES["kReceiptBytes"]
SIGNAL_BYTES = _VALUES["kSignalBytes"]
CHOICE_BYTES = _VALUES["kChoiceBytes"]
EXPERT_COUNT_BYTES = _VALUES["kExpertCountBytes"]
ROUND_TOKENS_BYTES = _VALUES["kRoundTokensBytes"]
PLAN_HEADER_BYTES = _VALUES["kPlanHeaderBytes"]
REQUEST_BYTES = _VALUES["kRequestBytes"]
