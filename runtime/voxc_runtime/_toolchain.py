"""All that the compiler takes from the runtime, besides its public names. It is no promise to anyone else."""

from typing import TYPE_CHECKING

from ._arrays import Array as Array
from ._arrays import Spec as Spec
from ._arrays import format_shape as format_shape
from ._cuda.gpus import Card as Card
from ._cuda.gpus import card_of as card_of
from ._cuda.gpus import gpus as gpus
from ._device import OpenMP as OpenMP
from ._device import Stream as Stream
from ._files import Contents as Contents
from ._files import check_unpacked_size as check_unpacked_size
from ._files import read_manifest as read_manifest
from ._files import user_path as user_path
from ._files import whole_file as whole_file
from ._formats.grid import Grid as Grid
from ._formats.grid import grid_difference as grid_difference
from ._formats.nifti import check_nifti_output as check_nifti_output
from ._formats.nifti import is_nifti as is_nifti
from ._formats.nifti import is_nifti_input as is_nifti_input
from ._formats.nifti import read_nifti as read_nifti
from ._formats.nifti import write_nifti as write_nifti
from ._formats.npy import quoted as quoted
from ._formats.npy import read_arrays as read_arrays
from ._formats.npy import write_npy as write_npy
from ._formats.volumes import files_of as files_of
from ._interface import DTYPES as DTYPES
from ._manifest import FlatManifest as FlatManifest
from ._manifest import Manifest as Manifest
from ._manifest import Offloading as Offloading
from ._manifest import PortEntry as PortEntry
from ._manifest import VariantEntry as VariantEntry
from ._measuring.accuracy import OPERATOR_LIMIT as OPERATOR_LIMIT
from ._measuring.accuracy import network_limit as network_limit
from ._measuring.accuracy import relative_error as relative_error
from ._measuring.stopwatch import Job as Job
from ._measuring.stopwatch import Package as Package
from ._module import MAX_THREADS as MAX_THREADS
from ._scans.channels_last import is_channels_last as is_channels_last
from ._scans.channels_last import with_channels_first as with_channels_first
from ._scans.modalities import modality_named as modality_named
from ._scans.recipe import NNUNET_STEPS as NNUNET_STEPS
from ._scans.recipe import STEPS as STEPS
from ._scans.recipe import Recipe as Recipe
from ._scans.recipe_file import check_keys as check_keys
from ._scans.recipe_file import read_keep_largest as read_keep_largest
from ._scans.recipe_file import read_labels as read_labels
from ._scans.recipe_file import read_modalities as read_modalities
from ._scans.recipe_file import read_recipe as read_recipe
from ._scans.recipe_parts import TORCH_MODES as TORCH_MODES
from ._scans.recipe_parts import Channel as Channel
from ._scans.recipe_parts import KeepLargest as KeepLargest
from ._scans.recipe_parts import Resampling as Resampling
from ._scans.recipe_parts import Resize as Resize
from ._scans.settings import items as items
from ._scans.settings import text as text
from ._segment.legend import chosen_labels as chosen_labels
from ._system.affinity import unpinned as unpinned
from ._system.host import SYSTEMS as SYSTEMS
from ._system.host import architecture as architecture
from ._system.host import cpu_features as cpu_features
from ._system.host import cpuinfo as cpuinfo
from ._system.host import default_threads as default_threads
from ._system.host import processor_name as processor_name
from ._system.host import system_of as system_of
from ._system.host import this_system as this_system
from ._system.host import variant_names as variant_names
from ._system.host import why_unfit as why_unfit
from ._system.library import c_library as c_library
from ._system.process import SHIELDED as SHIELDED
from ._system.process import crash_of as crash_of
from ._system.process import joined_command as joined_command
from ._system.process import split_command as split_command
from ._tasks.module import TaskModule as TaskModule
from ._tasks.outline import Outline as Outline
from ._tasks.task import Crop as Crop
from ._tasks.task import Islands as Islands
from ._tasks.task import Part as Part
from ._tasks.task import Refines as Refines
from ._tasks.task import Stage as Stage
from ._tasks.task import Task as Task
from ._terminal.console import new_app as new_app
from ._terminal.console import print_table as print_table
from ._terminal.console import print_warning as print_warning
from ._terminal.console import run_app as run_app
from ._terminal.console import say as say
from ._terminal.destinations import check_apart as check_apart
from ._terminal.destinations import check_destinations as check_destinations
from ._terminal.destinations import check_module_destination as check_module_destination
from ._terminal.progress import compile_progress as compile_progress
from ._toml import read_toml as read_toml

if TYPE_CHECKING:
    import typer

    from ._segment.command import Compiler


def add_segment_command(app: "typer.Typer", compiler: "Compiler") -> None:
    """It imports Typer, which nothing else here needs yet."""
    from ._segment.command import segment

    app.command(context_settings={"obj": compiler})(segment)
