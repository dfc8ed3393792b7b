"""Two llama.cpp servers answer the openai client while LAMMPS runs."""

import concurrent.futures as cf
import os
import signal
from pathlib import Path

import openai
import psutil

import rhapsody as rh
from support import LLM, MELT, save_results, until

TOPICS = ["Copper conducts heat well. ", "A neutron star is very dense. ", "Yeast turns sugar to gas. ", "Ice floats. "]


def ask(text, **options):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model="smol", messages=messages, temperature=0, **options)


def servers():
    """On this node."""
    return [process.pid for process in psutil.process_iter(["name"]) if process.info["name"] == "llama-server"]


def answer():
    whole = ask("What is the capital of France?", max_tokens=12).choices[0].message.content
    chunks = ask("What is the capital of France?", max_tokens=12, stream=True)
    return whole, [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content]


def reuse():
    """Each prefix is asked three times in a row, so any other routing would send one of them to the other replica."""
    shares = []
    for topic in TOPICS:
        usages = [ask(f"{topic * 15}Question {turn}?", max_tokens=1).usage for turn in range(3)]
        shares.append([usage.prompt_tokens_details.cached_tokens / usage.prompt_tokens for usage in usages])
    return shares


def kill_under_load():
    def call(number):
        text, parts = f"{number} is my number. Tell me a long story.", 0
        try:
            if number % 2:
                return "whole" if ask(text, max_tokens=24).usage.completion_tokens else "empty"
            for _ in ask(text, max_tokens=24, stream=True):
                parts += 1
            return "whole"
        except Exception as error:
            return "cut" if parts else repr(error)

    (victim,) = servers()  # so the other is on another node
    with cf.ThreadPoolExecutor(8) as threads:
        calls = [threads.submit(call, number) for number in range(40)]
        until(lambda: sum(call.done() for call in calls) >= 6, 200)
        os.kill(victim, signal.SIGKILL)
    until(lambda: llm.replicas == 2)
    return [call.result() for call in calls]


def lammps_meanwhile():
    was_running = lammps.running()
    Path("stop").touch()
    return was_running, lammps.result().stdout


Path("in.melt").write_text(
    MELT.read_text() + 'label more\nrun 100\nshell sleep 0.2\nif "$(is_file(stop)) == 0" then "jump in.melt more"\n'
)
with rh.Session("run") as s:
    command = [LLM / "bin/llama-server", "-m", LLM / "smol.gguf", "--host", "{host}", "--port", "{port}"]
    command += ["-t", "1", "-c", "4096", "-np", "2", "--metrics"]
    llm = s.start(rh.Service("llm", command=command, replicas=2, cores=2, routing="prefix", max_batch=4))
    until(lambda: llm.replicas == 2, 120)
    lammps = s.submit(rh.Task(command=["lmp", "-in", "in.melt", "-log", "none"], ranks=2))
    until(lammps.running)
    client = openai.OpenAI(base_url=llm.url + "/v1", api_key=s.token, max_retries=0)
    save_results(answer, reuse, kill_under_load, lammps_meanwhile)
