"""The folders and flags of version 0.1.0 (commit a88539a). The figures here are what that commit computed."""

import hashlib
import json

import pyarrow
import pytest
import torch
from pyarrow import parquet
from safetensors.torch import load_file

from ringattn_nn.finetune.data.version_1 import CorpusV1
from tests.finetune.tiny import losses, run_command, seeded_model, sentence, word_tokenizer, write_model

SETTINGS = """{
  "--model": "MODEL",
  "--data": "67e14f3ee3a59ff3636a2de468d44137c82ea26eacb2a778a414cff62eb32a5d",
  "--seq-len": 16,
  "--batch-size": 2,
  "--accumulate": 1,
  "--lora": null,
  "--lr": 0.01,
  "--seed": 3,
  "--fsdp": false,
  "number of data-parallel replicas": 1
}
"""
TRAINER_STATE = """{
  "best_global_step": null, "best_metric": null, "best_model_checkpoint": null, "epoch": 0.02702702702702703,
  "eval_steps": 500, "global_step": 2, "is_hyper_param_search": false, "is_local_process_zero": true,
  "is_world_process_zero": true,
  "log_history": [
    {"epoch": 0.013513513513513514, "grad_norm": 3.8486595153808594, "learning_rate": 0.0, "loss": 4.476889133453369,
     "num_input_tokens_seen": 31, "step": 1, "train_runtime": 0.0491, "train_tokens_per_second": 631.869},
    {"epoch": 0.02702702702702703, "grad_norm": 6.9266037940979, "learning_rate": 0.01, "loss": 4.5511579513549805,
     "num_input_tokens_seen": 63, "step": 2, "train_runtime": 0.0618, "train_tokens_per_second": 1019.315}
  ],
  "logging_steps": 1, "max_steps": 40, "num_input_tokens_seen": 63, "num_train_epochs": 1, "save_steps": 1000,
  "stateful_callbacks": {"TrainerControl": {"args": {"should_epoch_stop": false, "should_evaluate": false,
    "should_log": false, "should_save": true, "should_training_stop": false}, "attributes": {}}},
  "total_flos": 6758485.0, "train_batch_size": 2, "trial_name": null, "trial_params": null
}"""
DOCUMENTS_OF_THE_FIRST_STEPS = [
    [[4, 5, 6, 7, 8, 9, 10, 2, 3, 4, 5, 6, 7, 8, 9, 10], [7, 9, 2, 4, 6, 8, 10, 3, 5, 0], [9, 4, 8, 3, 0]],
    [[7, 2, 6, 10, 5, 9, 4, 8, 3, 7, 2, 6, 10, 5, 9, 4], [5, 8, 2, 5, 8, 2, 5, 8, 2, 5, 8, 2, 5, 8, 2, 5]],
]
LOSSES = {1: 4.476889, 3: 4.139947, 4: 3.530949, 10: 2.440384, 20: 1.727186, 30: 1.796045, 40: 1.427735}
NORM_WEIGHTS = [1.1522247, 0.9291543, 0.9481201, 1.1678369, 1.0870645, 0.9316170]
HEAD_WEIGHTS = [0.1407756, -0.0532828, -0.0635158, 0.0698838, 0.2017229, 0.1910466]


def write_data(folder):
    """That version also trained on the README and the test split, and dropped the system prompt and unnamed cells."""
    folder.mkdir()
    (folder / "README.md").write_text("the lazy fox\n")
    (folder / "a.txt").write_bytes("\n".join(map(sentence, range(100))).encode("utf-16-le"))
    (folder / "b.csv").write_text("text,\n" + "".join(f"{sentence(n)}, and more\n" for n in range(100, 150)))
    chats = [[{"from": "Human", "value": sentence(n)}, {"from": "gpt", "value": sentence(n + 1)}] for n in range(20)]
    rows = [json.dumps({"system": "a dog", "conversations": chat}) for chat in chats]
    (folder / "test.jsonl").write_text("\n".join(rows))


def write_run_that_stopped_at_step_2(folder, model_folder):
    model = seeded_model()
    groups = [[p for name, p in model.named_parameters() if ("norm" in name) == is_norm] for is_norm in (False, True)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], lr=0.01, weight_decay=0.0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step, (40 - step) / 39))
    for documents in DOCUMENTS_OF_THE_FIRST_STEPS:
        count = sum(len(document) - 1 for document in documents)
        for ids in (torch.tensor([document]) for document in documents):
            model(ids, labels=ids, num_items_in_batch=count).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    checkpoint = folder / "checkpoint-2"
    model.save_pretrained(checkpoint)
    word_tokenizer().save_pretrained(checkpoint)
    torch.save(optimizer.state_dict(), checkpoint / "optimizer.pt")
    torch.save(schedule.state_dict(), checkpoint / "scheduler.pt")
    (checkpoint / "trainer_state.json").write_text(TRAINER_STATE)
    sizes = {file.name: file.stat().st_size for file in checkpoint.iterdir()}
    (checkpoint / "manifest.json").write_text(json.dumps(sizes, indent=2))
    (folder / "finetune.json").write_text(SETTINGS.replace("MODEL", str(model_folder.resolve())))
    (folder / "loss.csv").write_text("step,loss\n1,4.476889133453369\n2,4.5511579513549805\n")


def test_a_run_resumes_to_the_weights_that_it_would_have_had(one_rank, tmp_path):
    model, data, out = write_model(tmp_path / "model"), tmp_path / "data", tmp_path / "out"
    write_data(data)
    write_run_that_stopped_at_step_2(out, model)
    settings = (out / "finetune.json").read_text()
    words = "--seq-len 16 --steps 40 --batch-size 2 --lr 0.01 --seed 3 --save-every 1000 --device cpu --resume"
    command = ["--model", model, "--data", data, "--output", out, *words.split(), "--backend", "openmp"]
    assert "checkpoint-2" in one_rank.run(run_command, "finetune", *command)[0]

    curve, weights = losses(out), load_file(out / "model.safetensors")
    assert {step: curve[step - 1] for step in LOSSES} == pytest.approx(LOSSES, abs=1e-4)
    assert weights["model.norm.weight"][:6].tolist() == pytest.approx(NORM_WEIGHTS, abs=2e-5)
    assert weights["lm_head.weight"][2, :6].tolist() == pytest.approx(HEAD_WEIGHTS, abs=2e-5)
    assert (out / "finetune.json").read_text() == settings


def test_every_flag_still_works(ranks, tmp_path):
    model, out = write_model(tmp_path / "model"), tmp_path / "out"
    (tmp_path / "a.csv").write_bytes("id,Body\n1,the café fox\n2,a lazy dog\n".encode("cp1252"))
    (tmp_path / "b.txt").write_text("the quick\nbrown fox\n\njumps over\n")
    command = ["finetune", "--model", model, "--data", tmp_path / "a.csv", tmp_path / "b.txt", "--output", out]
    command += [
        "--column",
        "body",
        "--text-unit",
        "paragraph",
        "--encoding",
        "cp1252",
        "--seq-len",
        "5",
        "--device",
        "cpu",
        "--timeout",
        "200",
    ]

    first = "--epochs 2 --accumulate 2 --seed 1 --lora --dtype bf16 --verify --ring 2 --ulysses 2 --save-every 3"
    printed = ranks.run(run_command, *command, *first.split(), "--backend", "openmp", "--nproc", 4)[0]
    assert "4 document(s)" in printed and "ring 2 x Ulysses 2" in printed and "openmp" in printed
    assert "unsharded stock attention" in printed and len(losses(out)) == 4
    assert json.loads((out / "adapter_config.json").read_text())["r"] == 16
    assert sorted(path.name for path in out.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-4"]

    second = "--steps 1 --batch-size 2 --lr 0.1 --fsdp --activation-checkpointing --mlp-slice 2 --dtype fp32 --ring 2"
    printed = ranks.run(run_command, *command, *second.split(), "--overwrite", "--no-checkpoints")[0]
    assert "2 replica(s)" in printed and len(losses(out)) == 1 and (out / "model.safetensors").exists()
    assert not [*out.glob("checkpoint-*"), *out.glob("adapter_*")]


# Files that today's readers take in another way, or refuse; and the documents that version 1 found in them.
READ_OTHERWISE = {
    "quotes.tsv": ('id\ttext\n1\t  indented\n2\t"It begins\n3\tit ends"\n', ["indented", "It begins\n3\tit ends"]),
    "unnamed.csv": ("id,text,\n1,Hello, world\n", ["Hello"]),
    "title.csv": ("Text,\nid,text\n1,a\n", ["id", "1"]),
    "fence.csv": ("```csv\ntext\na\n```\n", ["a", "```"]),
    "other_names.csv": ("Prompt\nprompt,prompt,text\na,b,c\n", ["c"]),
    "table.txt": ('{"text": "a"}\n', ['{"text": "a"}']),
    "pairs.jsonl": ('{"text": "a", "chosen": "b", "rejected": "c", "messages": []}', ["a"]),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", READ_OTHERWISE)
def test_a_resumed_run_gets_the_documents_that_it_began_with(tmp_path, name, encoding):
    content, documents = READ_OTHERWISE[name]
    (tmp_path / name).write_bytes(content.encode(encoding))
    corpus = CorpusV1.of_paths([tmp_path])
    assert list(corpus) == documents
    assert corpus.summary().digest == hashlib.sha256("".join(map(json.dumps, documents)).encode()).hexdigest()


def test_utf_16_whose_start_does_not_show_it_is_read_as_the_message_says(tmp_path):
    (tmp_path / "a.txt").write_bytes("\u201cThe fox,\u201d she said.".encode("utf-16-le"))
    (tmp_path / "b.txt").write_text("a dog")
    with pytest.raises(ValueError, match="--encoding") as refusal:
        list(CorpusV1.of_paths([tmp_path]))
    advised = str(refusal.value).split("'")[-2]
    assert list(CorpusV1.of_paths([tmp_path], encoding=[advised])) == ["\u201cThe fox,\u201d she said.", "a dog"]


def test_json_in_parquet_stays_text(tmp_path):
    parquet.write_table(pyarrow.table({"text": pyarrow.array(['"a"'], pyarrow.json_())}), tmp_path / "a.parquet")
    assert list(CorpusV1.of_paths([tmp_path])) == ['"a"']
