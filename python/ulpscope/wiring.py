"""Lists the frameworks and the listeners, and connects them. It is imported once torch has been."""

from .checkpoints.dtypes import ResumeChecks
from .checkpoints.flushed_state import FlushedState
from .checkpoints.log import CheckpointLog
from .checkpoints.numbering import Numbering
from .checkpoints.verifier import Verifier
from .checks.accumulation import NarrowAccumulation
from .checks.autocast_cache import StaleAutocastCache
from .checks.buffers import PoisonedBuffer
from .checks.check import Check
from .checks.cleaned_gradients import CleanedGradients
from .checks.clipping import ClipBeforeUnscale
from .checks.diagnoses import Diagnoses
from .checks.discarded import Discarded
from .checks.epsilon import FlushedEps
from .checks.fp8 import Fp8Range
from .checks.headroom import LowHeadroom
from .checks.hidden_overflow import HiddenOverflow
from .checks.inference import InferenceOverflow
from .checks.integers import IntegerCollision
from .checks.lost_update import LostUpdate
from .checks.non_finite import NonFinite
from .checks.silent import SilentChecks
from .checks.tables import RoundedTable
from .checks.underflow import GradientUnderflow
from .checks.unfinished_steps import UnfinishedSteps
from .core import frameworks
from .core.torch_internals import FEATURES
from .debug.layer_tensors import LayerTensors
from .debug.stops import Stops
from .incidents.phases import Phases
from .incidents.placement import Placement
from .incidents.progress import Progress
from .integrations.accelerate import Accelerate
from .integrations.cuda_graphs import CudaGraphs
from .integrations.dcp import DistributedCheckpoints
from .integrations.ddp import DDP
from .integrations.deepspeed import DeepSpeed
from .integrations.fsdp import FSDP
from .integrations.integration import Integration, Probe
from .integrations.lightning import Lightning
from .integrations.manual_updates import ManualUpdates
from .integrations.megatron import Megatron
from .integrations.python_warnings import PythonWarnings
from .integrations.returned_gradients import ReturnedGradients
from .integrations.safetensors import Safetensors
from .integrations.torch_amp import TorchScalers
from .integrations.torch_compile import TorchCompile
from .integrations.torch_distributed import TorchDistributed
from .integrations.torch_modules import TorchModules
from .integrations.torch_optim import TorchOptimizers
from .integrations.torch_saves import TorchSaves
from .integrations.torchao import Torchao
from .integrations.torchft import Torchft
from .integrations.torchtitan import Torchtitan
from .integrations.transformers import Transformers
from .link.debugger import Debugger
from .link.folder import RunFolder
from .metrics.compiled import CompiledAudits
from .metrics.layers import LayerEvents
from .metrics.steps import StepEvents
from .precision.meeting import SpreadProfiles
from .precision.profiler import Profiler
from .precision.stopped import StoppedSteps
from .precision.trigger import ProfileTrigger
from .ranks.job import Ranks
from .sensitivity.listener import Sensitivity
from .spikes.listener import Spikes
from .step.context import Context
from .step.guard import Guard
from .step.steps import Steps

INTEGRATIONS: list[type[Integration]] = [
    PythonWarnings,
    TorchModules,
    TorchOptimizers,
    TorchCompile,
    CudaGraphs,
    ManualUpdates,
    ReturnedGradients,
    TorchScalers,
    TorchSaves,
    TorchDistributed,
    DistributedCheckpoints,
    DDP,
    FSDP,
    Accelerate,
    DeepSpeed,
    Lightning,
    Megatron,
    Safetensors,
    Torchao,
    Torchft,
    Torchtitan,
    Transformers,
]

SILENT_CHECKS: list[type[Check]] = [
    HiddenOverflow,
    IntegerCollision,
    RoundedTable,
    PoisonedBuffer,
    Fp8Range,
    StaleAutocastCache,
    FlushedEps,
    GradientUnderflow,
    NarrowAccumulation,
    LostUpdate,
    LowHeadroom,
]


def attach(
    context: Context,
    debugger: Debugger,
    folder: RunFolder,
    progress: Progress,
    placement: Placement,
) -> Probe:
    """Builds the listeners, and patches torch."""
    for feature in FEATURES:
        feature.check(context.gaps)
    context.gaps.step = lambda: context.step_number
    guard, steps = Guard(context.gaps), Steps(context)
    guard.on_fork(steps.operations.stop)
    log, ranks = CheckpointLog(context, folder), Ranks(context, debugger, folder)
    probe = Probe(context, guard, steps, log, progress, placement, ranks)
    integrations = [integration(probe) for integration in INTEGRATIONS]
    tensors = LayerTensors(context, debugger)
    profiler = Profiler(context, guard, steps.operations, debugger.profiles)
    stopped = StoppedSteps(context, profiler)
    spread_profiles = SpreadProfiles(context, profiler, stopped)
    stops = Stops(context, debugger, tensors, stopped)
    step_events = StepEvents(context, debugger)
    diagnoses = Diagnoses(context, lambda: ranks.spread)

    # Each event goes through this list from top to bottom.
    context.listeners.extend(
        [
            Numbering(context, log),  # Every other listener sees the number after a resume.
            *integrations,
            CompiledAudits(context),  # It measures what the others then judge.
            step_events,
            ranks,  # A failing step is named to the other ranks by the count that is made here.
            NonFinite(context, diagnoses, stops.triggers.needs_origin),
            UnfinishedSteps(context, diagnoses),
            Discarded(context),
            CleanedGradients(context),
            # The next four report nothing on a step in which those above found NaN or Inf.
            FlushedState(context, log),
            ResumeChecks(context, log),
            ClipBeforeUnscale(context),
            SilentChecks(context, SILENT_CHECKS),
            InferenceOverflow(context),
            *profiler.checks,
            Verifier(context, log),  # It does not repeat what the checks of a resume have said.
            ranks.replicas,  # They are compared at once after a recovery that the verifier saw.
            Phases(context, progress),
            profiler,  # It does not repeat what a more specific check has reported.
            spread_profiles,
            Spikes(context, step_events.logits, log.resumed_from),
            stops,  # Every finding has been reported by now.
            tensors,
            Sensitivity(context, debugger),
            LayerEvents(context),  # A step that is stopped for needs its ranges.
            stops.actions,  # A skip that the user asks for at the stop applies to this update.
            ranks.weight_version,  # Other ranks may ask for shards until the update begins.
            log,
            ProfileTrigger(context, profiler, spread_profiles),  # What runs after it is recorded.
        ]
    )
    for integration in integrations:
        frameworks.add(integration)
        context.gaps.attempt(integration.part, integration.install)
    return probe
