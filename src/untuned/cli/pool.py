"""The `pool` commands: add, look at, change and export demos."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from untuned.cli.check import check
from untuned.cli.distill import distill
from untuned.cli.options import JsonFlag, Options, with_options
from untuned.cli.output import note, one_line, show, show_json
from untuned.errors import DataError, InputError
from untuned.records import Demo, demo_json
from untuned.settings import Settings

if TYPE_CHECKING:
    from untuned.pool import Pool

app = typer.Typer(
    rich_markup_mode=None, no_args_is_help=True, help="Make, search and edit pools of demos."
)

Name = Annotated[str, Argument(metavar="NAME", help="The pool's name.")]
NameOrFile = Annotated[str, Argument(metavar="NAME", help="A pool's name, or a data file.")]
Id = Annotated[str, Argument(metavar="ID", help="A demo's id, as `pool list NAME` shows it.")]


@app.command()
def add(
    name: Name,
    files: Annotated[
        list[str] | None,
        Argument(metavar="FILE...", help="Paths, hf://datasets/OWNER/NAME, or '-' for stdin."),
    ] = None,
    question: Annotated[str | None, Option(help="With --answer, adds one demo.")] = None,
    answer: Annotated[str | None, Option(help="The answer to --question.")] = None,
    pin: Annotated[bool, Option("--pin", help="Put what is added in every prompt.")] = False,
    source: Annotated[str | None, Option(help="Where it came from. By default the file.")] = None,
    question_column: Annotated[str | None, Option(help="The column of questions.")] = None,
    answer_column: Annotated[str | None, Option(help="The column of answers.")] = None,
    language: Annotated[
        str | None, Option(help="Keep only rows in these languages, such as en,de.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Add demos from files, or one by flags. A new name makes a new pool."""
    pool = _pool(name)
    one: dict[str, Any] = {}
    if question is not None and answer is not None and not files:
        added = pool.extend([Demo(question, answer, source or "user", pinned=pin)])
        # Adding it again finds it, and pins it if it was here before.
        one["id"] = pool.add(question, answer, pinned=pin).id
    elif question is not None or answer is not None:
        raise InputError(
            "To add one demo, give both --question and --answer, and no file. To name a file's "
            "columns, use --question-column and --answer-column."
        )
    elif not files and sys.stdin.isatty():
        raise InputError(f"Nothing to add to '{name}'. Give a file, or --question and --answer.")
    else:
        added = pool.add_files(
            *(files or ["-"]),
            question_column=question_column,
            answer_column=answer_column,
            language=language,
            source=source,
            pinned=pin,
        )
    skipped = added.skipped
    if as_json:
        counts = {"added": added.added, "duplicates": added.duplicates, "skipped": skipped.total()}
        show_json({"pool": name, **counts, "reasons": skipped, "demos": len(pool), **one})
        return
    show(
        f"Added {added.added:,} to '{name}'; {_count(added.duplicates, 'duplicate')}, "
        f"{skipped.total():,} skipped." + (f" Its id is {one['id']}." if one else "")
    )
    for reason, count in skipped.most_common():
        show(f"  {count:,} skipped: {reason}")


@app.command("list")
def list_(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="A pool's name, or a data file.")
    ] = None,
    limit: Annotated[int | None, Option(min=0, help="Show at most this many demos.")] = None,
    offset: Annotated[int, Option(min=0, help="Pass over this many first.")] = 0,
    pinned: Annotated[bool, Option("--pinned", help="Show only pinned demos.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List the pools, or the demos of one."""
    if name is None:
        _list_pools(as_json)
        return
    with _pool(name).reading() as store:
        total = store.count()
        offset, limit = min(offset, total), total if limit is None else min(limit, total)
        demos = store.head(pinned=True)[offset:][:limit] if pinned else store.page(offset, limit)
        if as_json:
            show_json({"pool": name, "total": total, "demos": [demo_json(one) for one in demos]})
            return
        for demo in demos:
            show(_line(demo))


@app.command("show")
def show_(name: NameOrFile, id: Id, as_json: JsonFlag = False) -> None:
    """Show one demo in full."""
    demo = _pool(name).get(id)
    if as_json:
        show_json(demo_json(demo))
        return
    show(f"Id: {demo.id}\nSource: {demo.source}\nPinned: {'yes' if demo.pinned else 'no'}")
    show(f"\nQuestion:\n{demo.question}\n\nAnswer:\n{demo.answer}")


@app.command()
@with_options("retriever")
def search(
    options: Options,
    name: NameOrFile,
    query: Annotated[list[str], Argument(metavar="QUERY", help="A question, or '-' for stdin.")],
    k: Annotated[int, Option("-k", "--limit", min=1, help="How many demos to show.")] = 10,
    as_json: JsonFlag = False,
) -> None:
    """Find the demos whose questions are most like a query."""
    text = sys.stdin.buffer.read().decode(errors="replace") if query == ["-"] else " ".join(query)
    if not text.strip():
        raise InputError("The query is empty. Give a question or a few words.")
    demos = _pool(name).search(text, k, Settings.of(**options).retriever)
    if as_json:
        show_json({"pool": name, "demos": [demo_json(demo) for demo in demos]})
        return
    for demo in demos:
        show(f"{demo.score:7.3f}  {_line(demo)}")
    if not demos:
        note("No demo matches.")


@app.command()
def edit(
    name: Name,
    id: Id,
    question: Annotated[str | None, Option(help="The new question.")] = None,
    answer: Annotated[str | None, Option(help="The new answer.")] = None,
    pin: Annotated[
        bool | None, Option("--pin/--unpin", help="Whether it is in every prompt.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Change or pin a demo. With no flag, it opens in $EDITOR."""
    from untuned.cli.editor import edited

    pool = _pool(name)
    before = pool.get(id)
    if (question, answer, pin) != (None, None, None) or pool.is_file:
        demo = pool.edit(id, question, answer, pin)
    else:
        with edited(before) as changes:
            demo = pool.edit(id, changes.get("question"), changes.get("answer"))
    if as_json:
        show_json(demo_json(demo))
    else:
        show(f"{'Unchanged' if demo == before else 'Saved'}: {_line(demo)}")


@app.command()
def remove(
    name: Name,
    ids: Annotated[list[str] | None, Argument(metavar="ID...", help="The demos' ids.")] = None,
    whole: Annotated[
        bool, Option("--all", help="Delete the pool. This resets `starter` to how it shipped.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Remove demos, or a whole pool."""
    if whole == bool(ids):
        raise InputError("Give either the ids of the demos to remove, or --all for the whole pool.")
    pool = _pool(name)
    if ids:
        pool.remove(*ids)
    count = len(set(ids)) if ids else pool.delete()
    if as_json:
        show_json({"pool": name, "removed": count})
    elif whole and name == "starter":
        show("Reset 'starter' to how it shipped.")
    else:
        show(f"Removed {_count(count, 'demo')} {'with' if whole else 'from'} the pool '{name}'.")


@app.command()
def export(
    name: NameOrFile,
    output: Annotated[
        Path | None, Option("-o", "--output", help="The file to write, if not stdout.")
    ] = None,
    format: Annotated[
        str | None, Option(help="jsonl or csv. By default the file's ending tells, else jsonl.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a pool as JSON Lines or CSV."""
    from untuned.pool.export import write_demos

    pool = _pool(name)
    format = format and format.lower()
    if output and str(output) != "-":
        count = pool.export(output, format)
        if as_json:
            show_json({"pool": name, "exported": count, "file": str(output)})
        else:
            note(f"Wrote {_count(count, 'demo')} to {output}.")
        return
    if as_json and format == "csv":
        raise InputError("--json and CSV cannot share stdout. Give -o FILE, or leave one out.")
    with pool.reading() as store:
        write_demos(store.page(), sys.stdout.buffer, format or "jsonl")
    sys.stdout.buffer.flush()


app.command()(check)
app.command()(distill)


def _pool(name: str) -> "Pool":
    from untuned.pool import Pool

    return Pool(name)


def _list_pools(as_json: bool) -> None:
    from untuned.pool import Pool

    sizes: dict[str, int | None] = {}
    for name in Pool.names():
        try:
            sizes[name] = len(Pool(name))
        except DataError as error:
            # One damaged pool must not hide the others.
            note(f"Warning: {error}")
            sizes[name] = None
    if as_json:
        show_json({"pools": [{"name": name, "demos": size} for name, size in sizes.items()]})
        return
    width = max(map(len, sizes))
    for name, size in sizes.items():
        show(f"{name:{width}}  {'unreadable' if size is None else _count(size, 'demo')}")


def _line(demo: Demo) -> str:
    return f"{demo.id}  {'[pinned] ' * demo.pinned}{one_line(demo.question, 70)}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
