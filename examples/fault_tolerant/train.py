"""A small transformer learns Python's manual on data-parallel ranks. The marked lines make it fault tolerant."""

import hashlib
import sys
from pydoc_data.topics import topics

import rhapsody as rh
from rhapsody.policies import Watchdog

WINDOW, WIDTH, BATCH, SAVE_EVERY = 32, 64, 16, 20


@rh.task(ranks=2, runtime="torch", retries=2)
def train(steps: int) -> tuple[str, float]:
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.letters, self.places = nn.Embedding(256, WIDTH), nn.Parameter(torch.zeros(WINDOW, WIDTH))
            self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True)
            self.head = nn.Linear(WIDTH, 256)

        def forward(self, text: torch.Tensor) -> torch.Tensor:
            mask = nn.Transformer.generate_square_subsequent_mask(WINDOW)
            return self.head(self.layer(self.letters(text) + self.places, mask, is_causal=True))

    here = rh.context()
    torch.distributed.init_process_group()
    torch.manual_seed(0)
    manual = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer, done = torch.optim.AdamW(model.parameters(), lr=3e-3), 0

    def loss_at(seed: int) -> torch.Tensor:
        starts = torch.randint(len(manual) - WINDOW, (BATCH, 1), generator=torch.Generator().manual_seed(seed))
        text = manual[starts + torch.arange(WINDOW + 1)]
        return nn.functional.cross_entropy(model(text[:, :-1]).transpose(1, 2), text[:, 1:])

    if saved := here.checkpoint.restore():  # fault tolerance
        done, state = saved
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    for step in range(done + 1, steps + 1):
        optimizer.zero_grad()
        loss_at(seed=step * here.size + here.rank).backward()  # so a step has the same batch in any attempt
        optimizer.step()
        here.heartbeat(step)  # fault tolerance
        if step % SAVE_EVERY == 0:
            here.checkpoint.save(step, {"model": model.state_dict(), "optimizer": optimizer.state_dict()})  # likewise

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    with torch.no_grad():
        return hashlib.sha256(weights.tobytes()).hexdigest()[:16], loss_at(seed=0).item()


if __name__ == "__main__":
    with rh.Session(policies=[Watchdog(stall=30)]) as s:  # fault tolerance
        digest, loss = s.submit(train, int(sys.argv[1]) if sys.argv[1:] else 1500).result()[0]
    print(f"weights {digest}, loss {loss:.2f} nats a letter")
    sys.exit(loss > 2.5)  # the letters' frequencies alone give 3.1
