"""`jagged train`, `jagged recommend` and `jagged evaluate`."""

import argparse
import contextlib
import csv
import dataclasses
import io
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from ._files import check_destination
from ._flags import add_log_arguments, log_options
from ._log import Log, read_log
from ._recommender import Recommender, choose_device
from ._settings import Settings

_SETTINGS = {field.name: field for field in dataclasses.fields(Settings)}
_USERS_AT_ONCE = 100_000


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jagged",
        description="From a log of users, items and times to recommendations.",
        epilog="Without a command, it reports on the installation.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    train, recommend, evaluate = parsers = [
        commands.add_parser(run.__name__.strip("_"), help=run.__doc__, description=run.__doc__)
        for run in (_train, _recommend, _evaluate)
    ]
    train.set_defaults(run=_train)
    recommend.set_defaults(run=_recommend)
    evaluate.set_defaults(run=_evaluate)
    for command in (recommend, evaluate):
        command.add_argument("model", type=Path, metavar="MODEL", help="what train wrote")
        command.add_argument("--top", type=int, default=10, metavar="K", help="(default: 10)")
    for command in (train, evaluate):
        command.add_argument("log", metavar="LOG", help="CSV or other text, JSON Lines or Parquet")
        add_log_arguments(command)
    train.add_argument("--out", type=Path, required=True, metavar="MODEL", help="a file to write")
    train.add_argument("--resume", action="store_true", help="go on from MODEL's last epoch saved")
    recommend.add_argument(
        "--user", nargs="+", action="extend", metavar="ID", help="(default: all)"
    )
    recommend.add_argument(
        "--now", type=int, metavar="TIME", help="Unix time (default: soon after their last event)"
    )
    for command in parsers:
        command.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
        for name in _SETTINGS if command is train else ["allow_repeats"]:
            field, flag = _SETTINGS[name], "--" + name.replace("_", "-")
            meaning = field.metadata["help"]
            if field.type is bool:
                command.add_argument(flag, action=argparse.BooleanOptionalAction, help=meaning)
            else:
                meaning += f" (default: {field.default})"
                command.add_argument(flag, type=field.type, metavar="N", help=meaning)
    return parser


def _open(path: Path | None, args: argparse.Namespace) -> Recommender:
    """A saved or a new Recommender, with the settings that the flags give."""
    found = Recommender(device=args.device) if path is None else Recommender.load(path, args.device)
    for name in _SETTINGS:
        if (value := getattr(args, name, None)) is not None:
            setattr(found, name, value)
    found._check()
    return found


def _read(args: argparse.Namespace) -> Log:
    log = read_log(args.log, **log_options(args))
    print(f"Read {args.log}: {log.description}")
    print(f"{len(log.items):,} events, {len(log.user_ids):,} users, {len(log.item_ids):,} items")
    return log


def _report(recommender: Recommender, log: Log, k: int) -> None:
    scores = recommender.evaluate(log, k)
    untested = len(log.user_ids) - scores["users"]
    print(
        f"Test: the last events of {scores['users']:,} users"
        + f"; {untested:,} more have a single event" * (untested > 0)
    )
    items = log.histories(log.items)
    repeats = int((items[:, :-1] == items.last()[:, None]).any().sum()) / scores["users"]
    if repeats > 0.05 and not recommender.allow_repeats:
        print(f"{repeats:.0%} of them repeat an item, which is a miss without --allow-repeats")
    popular = scores[f"popular HR@{k}"], scores[f"popular NDCG@{k}"]
    print("Most popular items: hit rate {:.4f}, NDCG {:.4f}".format(*popular))
    print(f"HR@{k} {scores[f'HR@{k}']:.4f} NDCG@{k} {scores[f'NDCG@{k}']:.4f}")


@contextlib.contextmanager
def _process_group(args: argparse.Namespace) -> Iterator[bool]:
    """Under torchrun, join the others and take a GPU. Yields whether this rank speaks."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ:
        yield True
        return
    if on_gpus := choose_device(args.device).type == "cuda":
        if args.device not in (None, "cuda"):
            raise ValueError(f"each process takes its own GPU: drop --device {args.device}")
        args.device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(args.device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    try:
        with contextlib.ExitStack() as quiet:
            if dist.get_rank():
                quiet.enter_context(contextlib.redirect_stdout(io.StringIO()))
                quiet.enter_context(warnings.catch_warnings(action="ignore"))
            yield dist.get_rank() == 0
    finally:
        dist.destroy_process_group()


def _train(args: argparse.Namespace) -> None:
    """train a model on a log, and test it on each user's last event"""
    out = args.out.expanduser().resolve()
    if out == Path(args.log).expanduser().resolve():
        raise ValueError(f"--out names the log, {args.log}; give the model another file")
    check_destination(out)
    # A new run leaves an earlier model as it is until the new one is finished.
    aside = out.with_name(out.name + ".partial")
    saved = next((path for path in (aside, out) if path.is_file() and path.stat().st_size), None)
    checkpoint = (saved if args.resume else saved and aside) or out
    with _process_group(args) as leads:
        if args.resume and not saved:
            print(f"There is no {args.out} to resume from yet, so starting afresh")
        resume = args.resume and saved is not None
        recommender, log = _open(saved if resume else None, args), _read(args)
        processes = f" in {dist.get_world_size()} processes" if dist.is_initialized() else ""
        print(f"Training on {choose_device(args.device).type}{processes}", flush=True)
        try:
            recommender.fit(log, resume=resume, checkpoint=checkpoint)
        except KeyboardInterrupt:
            if checkpoint.exists():
                print(f"\nAdd --resume to go on from the last epoch saved in {checkpoint}")
            raise
        if leads:
            checkpoint.replace(out)
            print(f"Saved the model to {args.out}")
            _report(recommender, log, 10)


def _recommend(args: argparse.Namespace) -> None:
    """print users' best items as CSV: user,item,rank,score"""
    recommender = _open(args.model, args)
    users = args.user or recommender.user_ids
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for start in range(0, len(users), _USERS_AT_ONCE):
        table = recommender.recommend(users[start : start + _USERS_AT_ONCE], args.top, now=args.now)
        *names, scores = table.to_pydict().values()
        writer.writerows([table.column_names] if start == 0 else [])
        writer.writerows(zip(*names, (f"{score:.6g}" for score in scores), strict=True))


def _evaluate(args: argparse.Namespace) -> None:
    """test a model on each user's last event in a log"""
    _report(_open(args.model, args), _read(args), args.top)


def main(argv: list[str]) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if getattr(args, "top", 1) < 1:
        parser.error(f"argument --top: must be at least 1, got {args.top}")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: print(f"warning: {text}", file=sys.stderr)
            args.run(args)
            sys.stdout.flush()
    except BrokenPipeError:  # As after `| head`. Python would flush, and fail, once more.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(1) from None
    except (ValueError, OSError, FloatingPointError) as error:
        raise SystemExit(f"error: {error}") from None
    except torch.OutOfMemoryError as error:
        raise SystemExit(f"error: {error}\nTry a smaller --batch-events or --dim.") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
