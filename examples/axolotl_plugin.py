"""Make axolotl's supervised fine-tuning sequence-parallel. With this folder on PYTHONPATH, add to the YAML file:

    plugins: [axolotl_plugin.RingAttnPlugin]
    ring: 2

`ulysses` may join `ring`, and `micro_batch_size` is per group.
"""

from axolotl.core.trainers import AxolotlTrainer
from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from ringattn_nn import SPConfig, hf


class Degrees(BaseModel):
    ring: int = 1
    ulysses: int = 1


class RingAttnPlugin(BasePlugin):
    def get_input_args(self):
        return f"{__name__}.Degrees"

    def load_datasets(self, cfg, preprocess=False):
        """axolotl goes on to load them itself, and derives the number of steps from `batch_size`."""
        if cfg.rl or cfg.reward_model or cfg.process_reward_model or (cfg.context_parallel_size or 1) > 1:
            raise ValueError("ringattn_nn's plug-in takes none of rl, reward models and context_parallel_size")
        groups = max(1, cfg.world_size // (cfg.ring * cfg.ulysses * (cfg.tensor_parallel_size or 1)))
        cfg.batch_size = cfg.micro_batch_size * cfg.gradient_accumulation_steps * groups

    def get_trainer_cls(self, cfg):
        class Trainer(hf.sequence_parallel(AxolotlTrainer)):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, sp_config=SPConfig.from_degrees(cfg.ring, cfg.ulysses), **kwargs)

            def _data_parallel_size(self):
                return self.replicas.count

            def _accumulate_token_counts(self, inputs):  # axolotl sums them over all ranks
                super()._accumulate_token_counts({"labels": inputs["labels"][:0]} if self.sp_config.rank else inputs)

        return Trainer
