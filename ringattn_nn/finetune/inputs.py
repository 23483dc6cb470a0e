"""The checks that need no model: the output folder, and every input file."""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ringattn_nn.finetune.data import version_1
from ringattn_nn.finetune.data.corpus import Corpus, Summary
from ringattn_nn.finetune.data.lines import DataError, check_encodings, clean, declared_encoding, read_lines
from ringattn_nn.finetune.data.sources import HELD_OUT, HUB, TRAIN, Skipped, Source, has_splits
from ringattn_nn.finetune.folder import POSITION_COLUMNS, OutputFolder, start_of
from ringattn_nn.finetune.options import DataOptions, EvaluateOptions, FinetuneOptions, GenerateOptions
from ringattn_nn.finetune.settings import VERSION


class Data(NamedTuple):
    corpus: Corpus | version_1.Corpus
    summary: Summary

    @classmethod
    def of(cls, corpus: Corpus) -> Data:
        return cls(corpus, corpus.summary())


def output_folder(options: FinetuneOptions) -> OutputFolder:
    if options.output is None:
        raise ValueError("--output is needed: the folder for the model, plot and checkpoints")
    return OutputFolder(Path(options.output))


def check_output(options: FinetuneOptions) -> None:
    folder = output_folder(options)
    for model in model_and_its_base(Path(options.model)):
        if model.resolve() == folder.path.resolve():
            raise ValueError(f"--output {folder.path} is the folder of --model, or of its base; choose another")
        folder.check_spares("--model", [model])
    folder.check_spares("--chat-template", [Path(options.chat_template)] if options.chat_template else [])
    folder.check(resume=options.resume, overwrite=options.overwrite)


def model_and_its_base(model: Path) -> Iterator[Path]:
    yield model
    if (adapter := model / "adapter_config.json").is_file():
        yield Path(json.loads(adapter.read_bytes()).get("base_model_name_or_path") or model)


def read_data(options: FinetuneOptions, version: int = VERSION) -> tuple[Data, Data | None]:
    """For training, and for evaluation if it has its own. Reads everything, so that any fault shows now."""
    if version == 1:
        held_out = held_out_corpus(options)
        return data_of_version_1(options), Data.of(held_out) if held_out else None
    corpus, held_out = find_data(options)
    if version == 2:
        corpus = replace(corpus, is_version_2=True, longest_row=sys.maxsize // 2)
        held_out = held_out and replace(held_out, is_version_2=True, longest_row=corpus.longest_row)
    training = Data.of(corpus)
    if options.train_on == "assistant" and set(training.summary.kinds) == {str}:
        raise ValueError("--train-on assistant is for chats and completions, but --data holds only plain text")
    return training, Data.of(held_out) if held_out else None


def find_data(options: FinetuneOptions) -> tuple[Corpus, Corpus | None]:
    """The files for training and for evaluation, none of them read yet."""
    training, held_out = corpus_of(options, options.data, options.split, TRAIN), held_out_corpus(options)
    sources = [*training.sources, *(held_out.sources if held_out else ())]
    check_options_apply(options, sources)
    if options.output is not None:
        output_folder(options).check_spares("--data", [source.path for source in sources])
    return without_files_of(held_out, training, options.data) if held_out else training, held_out


def held_out_corpus(options: FinetuneOptions) -> Corpus | None:
    names = options.eval_data or [name for name in options.data if has_splits(Path(name))] or options.data
    return corpus_of(options, names, options.eval_split, HELD_OUT) if options.eval_data or options.eval_split else None


def data_of_version_1(options: FinetuneOptions) -> Data:
    encoding = partial(declared_encoding, encodings=options.encoding)
    corpus = version_1.Corpus(options.data, options.column, options.text_unit, encoding)
    note = "this run is of version 1, and goes on reading its data as it began: every file, and one column of each"
    return Data(corpus, Summary(0, Counter(), corpus.digest(), [], [note]))


def read_evaluation_data(options: EvaluateOptions) -> tuple[Corpus, Summary]:
    """Here a text file is one document by default, as the loss by position needs long ones."""
    corpus = replace(corpus_of(options, options.data, options.split, HELD_OUT), usual_text_unit="file")
    check_options_apply(options, corpus.sources)
    if options.output is not None:
        OutputFolder(plot_path(options).parent).check_writable()
        table = plot_path(options).with_suffix(".csv")
        if table.exists() and not start_of(table).startswith(",".join(POSITION_COLUMNS).encode()):
            raise ValueError(f"this would write over {table}, which no evaluation wrote; choose another --output")
    return corpus, corpus.summary()


def plot_path(options: EvaluateOptions) -> Path:
    output = Path(options.output or ".")
    return output if output.suffix.lower() == ".png" else output / "loss_by_position.png"


def read_prompt(options: GenerateOptions) -> str:
    """The files, each as plain text whatever its name, and then the question."""
    check_encodings(options.encoding, list(map(Path, options.files)))
    texts = []
    for path in map(Path, options.files):
        if not path.is_file():
            raise ValueError(f"{path}: no such file")
        try:
            texts.append(clean("".join(read_lines(path, options.encoding))))
        except DataError as error:
            raise ValueError(f"{path}: {error}") from error
        if not texts[-1]:
            raise ValueError(f"{path}: the file is empty")
    if not (prompt := "\n\n".join(filter(None, (*texts, options.prompt)))):
        raise ValueError("--prompt is empty, and there is no file")
    return prompt


def without_files_of(held_out: Corpus, training: Corpus, named: Sequence[str | Path]) -> Corpus:
    """A file of --eval-data that lies in a folder of --data is not trained on."""
    paths = {source.path.resolve() for source in held_out.sources if source.kind != HUB}
    paths -= {Path(name).resolve() for name in named}
    entries = (
        Skipped(entry.path, "it is held out") if entry.path.resolve() in paths else entry for entry in training.entries
    )
    rest = replace(training, entries=tuple(entries))
    if not rest.sources:
        raise ValueError("every file of --data is also in --eval-data; hold out a part with --eval-share")
    return rest


def corpus_of(options: DataOptions, names: Sequence[str | Path], split: str | None, usual: tuple[str, ...]) -> Corpus:
    reading = {
        name: getattr(options, name) for name in ("column", "columns", "text_unit", "encoding", "quoting", "train_on")
    }
    return Corpus.of(names, split=split, usual_splits=usual, subset=options.subset, **reading)


def check_options_apply(options: DataOptions, sources: Sequence[Source]) -> None:
    first, kinds = sources[0].path, {source.kind for source in sources}
    check_encodings(options.encoding, [source.path for source in sources])
    if (options.column is not None or options.columns) and all(source.is_text and source.kind for source in sources):
        raise ValueError(f"--column{'s' * bool(options.columns)} was given, but {first} is plain text")
    if options.text_unit is not None and not any(source.is_text for source in sources):
        raise ValueError(f"--text-unit is for plain text, but in {first} each row is a document")
    if options.quoting is not None and not kinds & {".csv", ".tsv", ""}:
        raise ValueError(f"--quoting is for CSV and TSV files, and {first} is neither")
    if options.subset is not None and HUB not in kinds:
        raise ValueError(f"--subset is for a data set on the Hub, but {first} is on this machine")
