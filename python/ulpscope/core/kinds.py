"""The kinds of finding, each explained once. docs/findings.md is generated from them.

A kind that concerns only one check of `checks/` is described in that check's file.
"""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Kind:
    name: str
    severity: Severity
    explanation: str
    fix: str

    def __post_init__(self) -> None:
        ALL.append(self)


ALL: list[Kind] = []

# A value is NaN or infinite.

OVERFLOW = Kind(
    "overflow",
    "error",
    "An operation on finite values gave a result too large for its dtype, and that reached the "
    "loss or the gradients. Gradients that overflow under a loss scaler are routine, and do not "
    "count.",
    "Train in bfloat16, which has the range of float32: torch.autocast(..., "
    "dtype=torch.bfloat16). Or keep this layer and what it feeds in float32.",
)
INVALID_OPERATION = Kind(
    "invalid-operation",
    "error",
    "An operation got an input outside its domain: a division by zero, 0/0, the log of 0, the "
    "root of a negative number.",
    "Clamp the operand, or add an epsilon that its dtype can hold. If rounding made it zero or "
    "negative, compute this part in float32.",
)
EMPTY_REDUCTION = Kind(
    "empty-reduction",
    "error",
    "A mean, a variance or a loss had nothing to average.",
    "Skip a batch whose selection is empty or whose labels are all ignored, or sum and divide by "
    "a count that is at least 1.",
)
MASKED_ROW = Kind(
    "masked-row",
    "error",
    "A softmax got a row that is all -inf, as when left padding meets a causal mask.",
    "Let every row attend to at least one position, such as itself, or fill with "
    "torch.finfo(dtype).min in place of -inf.",
)
MASK_ARITHMETIC = Kind(
    "mask-arithmetic",
    "error",
    "A deliberate infinity was multiplied by zero, subtracted from another, or picked by a label.",
    "Keep masked positions out of this operation, for instance with torch.where or masked_fill "
    "on its input, and check that no label points at a masked class.",
)
NON_FINITE_CONSTANT = Kind(
    "non-finite-constant",
    "error",
    "The code writes NaN or Inf on purpose, and it reached the loss.",
    "Write a finite value, or keep those positions out of the loss.",
)
NON_FINITE_INPUT = Kind(
    "non-finite-input",
    "error",
    "A tensor already held NaN or Inf when the traced code first got it. One that the model "
    "replaces or discards does not count.",
    "Look at the code that made this tensor, and at this step's batch. If NaN marks missing data, "
    "replace it before any arithmetic: masking afterwards does not remove it.",
)
NON_FINITE_WEIGHT = Kind(
    "non-finite-weight",
    "error",
    "A parameter or a buffer held NaN or Inf before the step, and no update was seen to write it.",
    "Check how it was initialised or loaded. `ulpscope inspect --stats` shows whether a "
    "checkpoint holds NaN or Inf.",
)
SINGULAR_GRADIENT = Kind(
    "singular-gradient",
    "error",
    "The forward value is finite but the derivative is not, as for sqrt at 0. The line is the "
    "forward one. Under a loss scaler this shows only as skipped steps, which no scale cures.",
    "Keep the input away from that point before the operation, with clamp or a small epsilon. "
    "Masking the result with torch.where does not protect the gradient.",
)
OPAQUE_KERNEL = Kind(
    "opaque-kernel",
    "error",
    "Code that torch cannot see into, such as a Triton or C++ kernel, turned finite values into "
    "NaN or Inf. Memory from torch.empty that nothing wrote looks the same.",
    "Check the kernel against plain torch on this step's inputs: the dtype that it computes and "
    "stores in, and that it writes every element of its output.",
)
COMPILER_MISMATCH = Kind(
    "compiler-mismatch",
    "error",
    "Compiled code gives NaN or Inf where the same code, uncompiled, does not. The probe showed "
    "that by compiling parts of it again, and names the smallest module that fails alone.",
    "Keep this line out of the compiled code with torch.compiler.disable, or write it another "
    "way. Try another version of torch, and report it to the compiler's makers.",
)
OPTIMIZER_EPS = Kind(
    "optimizer-eps",
    "error",
    "The optimizer's eps rounds to zero in the parameter's dtype, and it divided by zero.",
    "Keep trainable parameters and their optimizer state in float32, with autocast for speed, "
    "and use an eps above zero.",
)
NON_FINITE_UPDATE = Kind(
    "non-finite-update",
    "error",
    "The optimizer turned finite gradients into non-finite weights.",
    "Check the learning rate and its schedule, and the optimizer's state after a resume. Keep "
    "trainable parameters in float32 if they are narrower.",
)
LOSS_SCALE_COLLAPSE = Kind(
    "loss-scale-collapse",
    "error",
    "The loss scale fell below 2^-14 and steps are still skipped. A GradScaler has no floor: it "
    "reaches 0, and then writes NaN into the weights.",
    "No loss scale fits these gradients. Look for an exploding layer or a loss that is summed "
    "where it should be averaged, or train in bfloat16.",
)
NON_FINITE = Kind(
    "non-finite",
    "error",
    "The loss or the gradients are not finite, and the origin was not found. The finding says why, "
    "and names the suspects that are left. The next steps are traced as they run, so if the fault "
    "comes again, its origin takes this finding's place.",
    "Look at the layers' ranges on this step, and at the reason that the finding gives.",
)
FROM_ANOTHER_RANK = Kind(
    "from-another-rank",
    "error",
    "This rank only received NaN or Inf, through a collective. It shows as a consequence of the "
    "other rank's finding, and by itself only where that rank's record is missing.",
    "Look at the finding of the rank where it began.",
)

HIDDEN_OVERFLOW = Kind(
    "hidden-overflow",
    "error",
    "A value overflowed, and a later operation made it finite and wrong: rsqrt or a division "
    "gives 0, and nan_to_num or a clamp gives the dtype's limit. An exp that overflows on the "
    "way to a sigmoid gives the right limit, and does not count.",
    "Compute this part in float32 and cast the result back, as in x.float().pow(2).mean(), or "
    "train in bfloat16.",
)

# What the editor's NaN/Inf breakpoint stops for.
NON_FINITE_KINDS = tuple(ALL)

# Silent: everything stays finite.

FLUSHED_EPS = Kind(
    "flushed-eps",
    "warning",
    "An epsilon is below the smallest float16 value, so it guards nothing. In forward code it is "
    "only `info` until the guarded value really is zero.",
    "Compute this part in float32, or use an epsilon that float16 can hold, such as 1e-4.",
)
SCALER_FP16_PARAMETERS = Kind(
    "scaler-fp16-parameters",
    "error",
    "A trainable parameter is float16, and GradScaler refuses to unscale float16 gradients. The "
    "line is the cast, not the one that raises.",
    "Leave trainable parameters in float32, also after loading. Autocast makes the float16 copies.",
)
LOW_HEADROOM = Kind(
    "low-headroom",
    "warning",
    "A layer's output is within two bits of its dtype's limit, has at least doubled, and is "
    "still growing fast enough to get there. If the run then overflows, that finding takes this "
    "one's place.",
    "Move to bfloat16 before it overflows, or hold the growth back with weight decay or a lower "
    "learning rate.",
)

# A checkpoint or a resume changed something.

FLUSHED_OPTIMIZER_STATE = Kind(
    "flushed-optimizer-state",
    "error",
    "The optimizer's second moment went through a narrow dtype, which flushed 1% or more of it "
    "to zero. After a resume those weights take steps that are far too large.",
    "Save the optimizer state in float32.",
)
RESUME_DTYPE = Kind(
    "resume-dtype",
    "warning",
    "After a resume a trainable parameter is narrower than it was saved.",
    "Build the model in the checkpoint's dtype, and do not cast it after loading.",
)
RESUME_STATE_DTYPE = Kind(
    "resume-state-dtype",
    "error",
    "Optimizer.load_state_dict casts state to the parameters' dtype, which rounds float32 master "
    "weights and moments of a 16-bit model.",
    "After load_state_dict, put the optimizer state tensors back in their saved dtype.",
)
RESUME_WITHOUT_STATE = Kind(
    "resume-without-state",
    "warning",
    "The weights were loaded from a checkpoint that has optimizer state, and the optimizer starts "
    "afresh. For a file from another process it is only `info`, as fine-tuning does this on "
    "purpose.",
    "Call optimizer.load_state_dict with the checkpoint's state.",
)
RESUME_LOSS_SCALE = Kind(
    "resume-loss-scale",
    "warning",
    "The optimizer was restored and the scaler was not, so it has to find its scale again by "
    "skipping steps. Where the earlier scale is unknown it is only `info`.",
    "Save scaler.state_dict() with the checkpoint, and load it on resume.",
)
RESUME_MISMATCH = Kind(
    "resume-mismatch",
    "error",
    "On the first update after a resume, a trained parameter or its optimizer state is not what "
    "was saved, or was never loaded. It is a warning where the values were only rounded to 16 "
    "bits, or were changed after loading.",
    "Save and load every tensor in its own dtype, load with strict=True, and initialise nothing "
    "after loading.",
)
DTYPE_POLICY = Kind(
    "dtype-policy",
    "error",
    "Past step 0, weights were loaded from a dtype other than --checkpoint-dtype. float16 never "
    "counts as bfloat16. It is a warning where the checkpoint's step is unknown.",
    "Save in the configured dtype, or change --checkpoint-dtype.",
)

# The loss or the gradient norm jumps.

LOSS_SPIKE = Kind(
    "loss-spike",
    "info",
    "The loss or the gradient norm jumped far above its usual noise. The finding's `cause` is "
    "`batch`, `weights`, `precision` or `unknown`. It is a warning if the run does not recover. "
    "See [Spikes](spikes.md).",
    "Nothing, if the run recovers and spikes are rare. Otherwise resume from the checkpoint that "
    "the finding names, with the cause removed.",
)

# Replicas disagree.

REPLICA_DRIFT = Kind(
    "replica-drift",
    "error",
    "Data-parallel replicas hold different weights. Averaging gradients never brings them back "
    "together, and a checkpoint keeps only one of them. Local SGD does not count.",
    "Give every replica the same gradients and make the same changes to its weights and its "
    "optimizer. Then restart all of them from one checkpoint.",
)
LOSSY_TRANSFER = Kind(
    "lossy-transfer",
    "error",
    "A replica got its weights rounded to 16 bits while its peers kept theirs. All apply the "
    "same updates from then on, so the gap stays.",
    "Send the state in its own dtype. Or round the weights in place on every replica at the same "
    "step, before sending them.",
)
