"""This module declares the commands, their options and their help. Each imports its work only when it runs."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from paddle_resume import __version__
from paddle_resume.cli import inputs
from paddle_resume.cli.output import Report
from paddle_resume.core.user_input import parse_path

if TYPE_CHECKING:
    from paddle_resume.cli.sources import Source

_DEFAULT_SHARD_SIZE = "5GB"
_DTYPES = inputs.Word(
    "float32", "bfloat16", "float16", short={"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
)

# `running.main` looks for the flag itself, so that it applies to a wrong use too.
_json = click.option("--json", is_flag=True, expose_value=False, help="Print one JSON object, also for an error.")
_path = click.argument("path", type=inputs.SOURCE)
_run = click.argument("run", type=inputs.SOURCE)
_shard_size = click.option(
    "--shard-size",
    "--max-shard-size",
    type=inputs.SIZE,
    help=f"The most weights in one file, such as 2GB or 500MiB. The default is {_DEFAULT_SHARD_SIZE}.",
)
_overwrite = click.option("--overwrite", is_flag=True, help="Replace DEST and all that it holds.")


@click.group(
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        # The Trainer's flags have underscores, and fingers remember that.
        "token_normalize_func": lambda word: word.strip().lower().replace("_", "-"),
    }
)
@click.version_option(__version__, message="paddle-resume %(version)s")
@_json
def command() -> None:
    """Look into, check, compare, export, average and prune checkpoints without Paddle, or run a PaddleFormers job.

    RUN is a run's folder, the Trainer's output_dir. PATH is a checkpoint's folder or a run's. Either may
    be a URL such as s3://bucket/run.

    Exit status: 0 fine, 1 damaged or different, 2 wrong use or cannot read, 3 a fault of this program.
    """


@command.command("list")
@_run
@click.option("--verify", is_flag=True, help="Read every byte, and exit with 1 if a checkpoint is damaged.")
@_json
@inputs.with_sources
def list_(run: "Source", verify: bool) -> Report:
    """Show a run's checkpoints, the last saved first.

    Marks the best one, and the one that resume_from_checkpoint="auto" would take. The state comes from manifests
    and file sizes, unless you pass --verify.
    """
    from paddle_resume.cli import listing

    return listing.list_run(run, verify=verify)


@command.command()
@_path
@click.option("--tensors", is_flag=True, help="List every tensor, with its type and its whole shape.")
@click.option("--arguments", is_flag=True, help="Show all of the run's flags, and not only the main ones.")
@_json
@inputs.with_sources
def inspect(path: "Source", tensors: bool, arguments: bool) -> Report:
    """Show a checkpoint's progress, layout, arguments and sizes.

    For a run's folder, that is its newest intact checkpoint.
    """
    from paddle_resume.cli import inspecting

    return inspecting.inspect(path, tensors=tensors, arguments=arguments)


@command.command()
@_path
@click.option("--finite", is_flag=True, help="Also fail if a tensor holds NaN or infinity.")
@click.option(
    "--record",
    is_flag=True,
    help="Leave a note in a damaged checkpoint, so that rotation and prune stop counting it. Clear an intact one's.",
)
@_json
@inputs.with_sources
def verify(path: "Source", finite: bool, record: bool) -> Report:
    """Check every byte, and name what is damaged.

    Also checks that the saved pieces cover each tensor exactly once. For a run's folder, it checks all checkpoints.
    """
    from paddle_resume.cli import verifying

    return verifying.verify(path, finite=finite, record=record)


@command.command()
@click.argument("a", type=inputs.SOURCE)
@click.argument("b", type=inputs.SOURCE)
@click.option(
    "--tolerance",
    type=inputs.TOLERANCE,
    default="0",
    help="Let elements differ by this much. By default they must be equal to the bit.",
)
@click.option("--weights-only", is_flag=True, help="Judge by the model's weights and buffers alone.")
@_json
@inputs.with_sources
def diff(a: "Source", b: "Source", tolerance: float, weights_only: bool) -> Report:
    """Show how two checkpoints differ, whatever their layouts.

    A and B are checkpoints, runs or exports, also in the stock formats. They are different if tensors, the position
    in the run, the scheduler or the loss scaler are. Other arguments, layouts and random number generators are shown,
    and do not count.
    """
    from paddle_resume.cli import diffing

    return diffing.diff(a, b, tolerance=tolerance, weights_only=weights_only)


@command.command()
@_run
@click.option("--quick", is_flag=True, help="Check only manifests and file sizes, which misses a flipped bit.")
@_json
@inputs.with_sources
def latest(run: "Source", quick: bool) -> Report:
    """Print the path of the checkpoint that "auto" would take.

    As a resume does, it reads that checkpoint through and passes over damaged ones. It prints no path, and exits
    with 1 if all are damaged, and with 2 if there is none.
    """
    from paddle_resume.cli import listing

    return listing.latest(run, quick=quick)


@command.command()
@_path
@click.argument("dest", type=inputs.FOLDER)
@click.option(
    "--format",
    "form",
    type=inputs.Word("weights", "hf", "unified", "flex", short={"huggingface": "hf"}),
    default="weights",
    help="weights (the default) is for PaddleNLP's from_pretrained. hf is a PaddleFormers model in Hugging Face's "
    "layout, for a model_name_or_path. unified and flex are checkpoints, with the optimizer, that the stock Trainers "
    "of PaddleNLP and PaddleFormers resume.",
)
@click.option("--dtype", type=_DTYPES, help="Convert the weights, from master weights where there are any.")
@_shard_size
@click.option(
    "--visible-cards",
    "visible_devices",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="For a unified or flex export of a GPU run: how many devices each process of the stock Trainer will see.",
)
@_overwrite
@_json
@inputs.with_sources
def export(
    path: "Source",
    dest: Path,
    form: str,
    dtype: str | None,
    shard_size: int | None,
    visible_devices: int | None,
    overwrite: bool,
) -> Report:
    """Write whole weights, or a checkpoint for the stock Trainer.

    The tokenizer and the other side files go along. DEST appears complete or not at all.
    """
    from paddle_resume.cli import exporting

    if form in exporting.RESUMABLE and (dtype or shard_size):
        raise click.UsageError(
            "--dtype and --shard-size are for --format weights and hf. To resume, the stock Trainer needs the saved "
            "types, and in one process it reads only one file of each kind."
        )
    if form not in exporting.RESUMABLE and visible_devices:
        raise click.UsageError("--visible-cards is for --format unified and flex.")
    shard_size = shard_size or inputs.parse_size(_DEFAULT_SHARD_SIZE)
    return exporting.export(path, dest, exporting.Options(form, dtype, shard_size, visible_devices, overwrite))


@command.command()
@click.argument("paths", metavar="PATH...", type=inputs.SOURCE, nargs=-1, required=True)
@click.option("--output", "-o", "dest", type=inputs.FOLDER, metavar="DEST", required=True, help="The folder to write.")
@click.option(
    "--last",
    type=click.IntRange(2),
    metavar="N",
    help="Take N checkpoints of one run: its newest, and the intact ones that it was trained from.",
)
@click.option(
    "--weights",
    type=inputs.WEIGHTS,
    help="The share of each checkpoint, such as 1,2,1; with --last, the oldest first. By default, all are equal.",
)
@click.option(
    "--format",
    "form",
    type=inputs.Word("weights", "hf", short={"huggingface": "hf"}),
    default="weights",
    help="weights (the default) or hf, as for export.",
)
@click.option("--dtype", type=_DTYPES, help="The type of the result. The default is that of the saved weights.")
@_shard_size
@_overwrite
@_json
@inputs.with_sources
def average(
    paths: tuple["Source", ...],
    dest: Path,
    last: int | None,
    weights: tuple[float, ...] | None,
    form: str,
    dtype: str | None,
    shard_size: int | None,
    overwrite: bool,
) -> Report:
    """Export the mean of several checkpoints' weights.

    Name two or more checkpoints of one model, or one run with --last. Their layouts and formats may differ. Master
    weights are used where there are any. Side files and integer tensors come from the highest step.
    """
    from paddle_resume.cli import averaging, exporting

    if last and len(paths) > 1:
        raise click.UsageError("--last takes one run. To average checkpoints of several, name each, without --last.")
    if (count := last or len(paths)) < 2:
        raise click.UsageError(
            "An average needs two checkpoints or more. Name them, or a run with --last N. For one, use export."
        )
    if weights and len(weights) != count:
        raise click.UsageError(
            f"--weights needs one number for each of the {count} checkpoints, and has {len(weights)}."
        )
    options = exporting.Options(form, dtype, shard_size or inputs.parse_size(_DEFAULT_SHARD_SIZE), None, overwrite)
    return averaging.average(paths, last, weights, dest, options)


@command.command()
@_run
@click.option(
    "--keep",
    "--save-total-limit",
    type=click.IntRange(1),
    metavar="N",
    help="How many to keep, counted as by --save_total_limit. The default is the run's own limit.",
)
@click.option(
    "--keep-every",
    "--save-keep-every",
    type=click.IntRange(0),
    metavar="N",
    help="Also keep steps that are a multiple of N. The default is the run's own rule, and 0 is none.",
)
@click.option(
    "--keep-best",
    "--save-keep-best",
    type=click.IntRange(0),
    metavar="K",
    help="Also keep the K best by their saved metric. The default is the run's own rule, and 0 is none.",
)
@click.option("--yes", "-y", is_flag=True, help="Delete. Without this, only show what would go.")
@_json
@inputs.with_sources
def prune(run: "Source", keep: int | None, keep_every: int | None, keep_best: int | None, yes: bool) -> Report:
    """Delete a run's older checkpoints, or show which would go.

    The newest intact checkpoint, which is read through first, and the best one always stay. So do damaged ones, links,
    renamed copies, and stock checkpoints with no newer one of paddle_resume. Nothing is deleted from a disk while a job
    is saving to RUN.
    """
    from paddle_resume.cli import pruning

    return pruning.prune(run, {"limit": keep, "keep_every": keep_every, "keep_best": keep_best}, delete=yes)


@command.command()
@_path
@click.option("--step", type=click.IntRange(1, 2**62), required=True, metavar="N", help="The step, counted from 1.")
@_json
@inputs.with_sources
def samples(path: "Source", step: int) -> Report:
    """Show the dataset indices that a step trained on.

    This holds through changes of the batch size and the ranks. Streams and a script's own samplers have no order that
    can be computed. For them, it says so and exits with 2.
    """
    from paddle_resume.cli import sampling

    return sampling.samples(path, step)


@command.command(context_settings={"ignore_unknown_options": True, "token_normalize_func": None})
@click.argument("settings", metavar="FILE")
@click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1)
def train(settings: str, overrides: tuple[str, ...]) -> Report:
    """Run a PaddleFormers job, or bring it back, with these checkpoints.

    It takes what `paddleformers-cli train` takes, and paddle_resume's flags as further keys. It resumes from the newest
    intact checkpoint in output_dir. On SIGTERM it saves, and exits with 75. Otherwise the exit status is the job's.
    """
    from paddle_resume.cli import training

    training.train(parse_path(settings), overrides)
