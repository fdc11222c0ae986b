"""Libraries that train through torch.distributed, on rsdist and on Gloo. Every rank runs this."""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rsdist.compat
import rsdist.torch
from tests.checks import Checks

check = Checks()
RANK = int(os.environ["RANK"])
COMPILER = os.environ.get("COMPILER", "aot_eager")


def assert_like_gloo(train):
    losses = {}
    for backend in ("rsdist", "gloo"):
        store = dist.FileStore(f"{os.environ['FOLDER']}/{next(stores)}", 2)
        dist.init_process_group(backend, store=store, rank=RANK, world_size=2)
        torch.manual_seed(0)
        losses[backend] = train()
        assert dist.get_backend() == backend
        dist.barrier()
        dist.destroy_process_group()
    torch.testing.assert_close(losses["rsdist"], losses["gloo"])
    assert losses["rsdist"][-1] < losses["rsdist"][0]


stores = iter(range(100))


def make():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def descend(model):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(4):
        optimizer.zero_grad()
        (loss := (model(torch.full((2, 4), RANK + 1.0)) - 3).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@check
def compile_around_ddp():
    assert_like_gloo(
        lambda: descend(torch.compile(DistributedDataParallel(make()), backend=COMPILER))
    )


@check
def compile_inside_ddp():
    assert_like_gloo(
        lambda: descend(DistributedDataParallel(torch.compile(make(), backend=COMPILER)))
    )


@check
def compile_a_function_with_collectives():
    def step(library, x):
        y = x * 2
        library.broadcast(y, 1)
        z = y + x
        library.all_reduce(z, async_op=True).wait()
        library.all_reduce(z)
        return z + 1

    for library, backend in [(dist, "rsdist"), (rsdist.compat, "gloo")]:
        library.init_process_group(backend)
        compiled = torch.compile(step, backend=COMPILER)
        for _ in range(3):
            assert compiled(library, torch.tensor([RANK + 1.0])).item() == 23
        if library is rsdist.compat:
            torch.manual_seed(0)
            ours = descend(torch.compile(library.DistributedDataParallel(make()), backend=COMPILER))
            torch.manual_seed(0)
            assert ours == descend(library.DistributedDataParallel(make()))
        library.destroy_process_group()


def forget_accelerate():
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


@check
def accelerate_has_the_losses_of_gloo():
    from accelerate import Accelerator

    def train():
        forget_accelerate()
        accelerator, model, losses = Accelerator(cpu=True), make(), []
        loader = torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=16, shuffle=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        assert isinstance(model, DistributedDataParallel)
        for batch in [*loader, *loader, *loader]:
            optimizer.zero_grad()
            accelerator.backward(loss := (model(batch) - batch[:, :1]).square().mean())
            optimizer.step()
            losses.append(accelerator.gather(loss.detach()).mean().item())
        return losses

    assert_like_gloo(train)


@check
def transformers_trainer_has_the_losses_of_gloo():
    import transformers

    def train():
        forget_accelerate()
        sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(4, (64, 8))]
        settings = transformers.TrainingArguments(
            os.environ["FOLDER"],
            use_cpu=True,
            max_steps=4,
            learning_rate=0.02,
            logging_steps=1,
            disable_tqdm=True,
        )
        model = transformers.GPT2LMHeadModel(config)
        trainer = transformers.Trainer(model, settings, train_dataset=rows)
        trainer.train()
        assert isinstance(trainer.model_wrapped, DistributedDataParallel)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    assert_like_gloo(train)


if __name__ == "__main__":
    check.run(RANK)
