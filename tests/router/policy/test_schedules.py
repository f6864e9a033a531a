"""Seeded storms of requests and faults. No job may hang or get a wrong token, and no page may leak."""

import random

import pytest

from ekiden.core.messages import SetRole
from router.generation import JobError, Targets
from tests.support.checksum_runner import COPYING, POISON, continuation, next_token
from tests.support.toy_cluster import TIMEOUT_S, ToyCluster, toy_grammar


def constrained_continuation(prompt, max_tokens, seed, stop_tokens, **_):
    reply = []
    while len(reply) < max_tokens and not (reply and reply[-1] in stop_tokens):
        reply.append(next_token(prompt + reply, seed, allowed=toy_grammar(reply)))
    return reply


class Storm:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.cluster = ToyCluster(
            rng,
            prefill=rng.choice([0, 1, 2]),
            decode=rng.choice([1, 2, 3]),
            steps=rng.choice([1, 3]),
            remote=rng.choice([True, False]),
            pages=rng.choice([16, 24, 64]),
            snapshot_pages=rng.choice([0, 1, 3]),
            **rng.choice([{}, {"max_guesses": 7}, {"max_guesses": 7, "head_guesses": 3}]),
            ranks=rng.choice([1, 1, 2, 3]),
            host_pages=rng.choice([0, 3, 40]),
        )
        self.histories = [[rng.randrange(100) for _ in range(44)] for _ in range(3)]
        self.expected, self.prompts, self.may_be_cut, self.kills = {}, {}, set(), 0

    def submit(self):
        rng = self.rng
        prompt = rng.choice(self.histories)[: rng.randint(1, 40)] + [7] * rng.choice([0, 0, 1, 4])
        job = {
            "max_tokens": rng.choice([1, 2, 5, 20]),
            "seed": rng.choice([0, 1, COPYING, COPYING]),
            "stop_tokens": rng.choice([(), range(30)]),
            "min_tokens": rng.choice([0, 0, 3]),
        }
        if rng.random() < 0.03:
            self.expected[self.cluster.submit([POISON, *prompt[1:]], **job)] = None
            return
        targets = rng.choice([Targets(), Targets(), Targets(batch=True), Targets(tpot_s=0.014)])
        options = {
            "sampling": {"presence_penalty": rng.choice([0, 1]), "top_logprobs": 1},
            "targets": targets,
        }
        if rng.random() < 0.3:
            job["min_tokens"] = 0
            reply, options["grammar"] = constrained_continuation(prompt, **job), "toy"
        else:
            reply = continuation(prompt, **job)
        key = self.cluster.submit(prompt, **job, **options)
        self.expected[key], self.prompts[key] = reply, prompt
        self.histories.append(prompt + reply)

    def cancel(self):
        if self.expected:
            key = self.rng.choice(list(self.expected)[-8:])
            self.may_be_cut.add(key)
            self.cluster.dispatcher.cancel(key)

    def replace_worker(self):
        worker = self.rng.choice(list(self.cluster.workers.values()))
        self.cluster.kill(worker.name)
        for _ in range(self.rng.choice([0, 10])):
            self.cluster.step()
        self.cluster.add(worker.view.role)
        self.kills += 1

    def drain(self):
        if (workers := self.cluster.fleet.ready()) and len(self.cluster.workers) < 7:
            self.cluster.add("decode")
            self.cluster.drain(self.rng.choice(workers).id)

    def change_role(self):
        worker = self.rng.choice(list(self.cluster.workers.values()))
        self.cluster.add("decode")
        worker.scheduler.handle(SetRole("prefill" if worker.view.role == "decode" else "decode"), 0)

    def break_pull(self):
        for worker in self.cluster.workers.values():
            if worker.pulls:
                worker.break_pull(self.rng.choice(list(worker.pulls)))

    def pause(self):
        self.cluster.now += TIMEOUT_S * self.rng.choice([0.6, 1.1])


@pytest.mark.parametrize("seed", range(120))
def test_every_job_gets_its_own_tokens_and_nothing_leaks(seed):
    storm = Storm(seed)
    cluster, rng = storm.cluster, storm.rng
    events = [storm.submit, storm.cancel, storm.break_pull, storm.pause, storm.drain, storm.replace_worker]
    events.append(storm.change_role)
    for event in rng.choices(events, [24, 4, 3, 2, 1, 1, 0.5], k=40):
        event()
        cluster.settle()
        for _ in range(rng.choice([0, 3, 20])):
            cluster.step()
    cluster.run()

    for key, expected in storm.expected.items():
        tokens, news = cluster.tokens(key), cluster.news[key]
        assert tokens == (expected or [])[: len(tokens)]
        if key in storm.may_be_cut:
            continue
        if isinstance(news[-1], JobError):
            assert ("not finite" in str(news[-1]) and expected is None) or (
                "workers died" in str(news[-1]).lower() and storm.kills >= 3
            )
        else:
            assert tokens == expected
            positions = [-one.chosen for progress in news for one in progress.logprobs]
            assert positions == [len(storm.prompts[key]) + at for at in range(len(tokens))]
            assert [bool(progress.finish) for progress in news] == [False] * (len(news) - 1) + [True]
    cluster.check_at_rest()
