"""Each way in which a popular client hands an application its reply to a chat.

The application is a process in the main environment, since SGLang and LiteLLM need different
releases of OpenAI's client.
"""

import asyncio
import functools
import json
import operator
import os
import subprocess
import sys
from pathlib import Path

from ulens_fast.client import ulens_of

ROOT = Path(__file__).parents[2]
OPTIONS = {"ulens_spans": "word", "repeat_penalty": 1}  # llama.cpp's own default is a penalty
# With these, no client reports to its makers or looks anything up.
OFFLINE = {
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it loads any .env file
}
_SAMPLING = {"temperature": 0, "max_tokens": 12}


def _request(model, prompt):
    messages = [{"role": "user", "content": prompt}]
    return {"model": model, "messages": messages, "extra_body": dict(OPTIONS), **_SAMPLING}


def _openai(url):
    import openai

    return openai.OpenAI(base_url=url, api_key="none", max_retries=0).chat.completions


def openai_whole(url, model, prompt):
    return _openai(url).create(**_request(model, prompt))


def openai_json(url, model, prompt):
    return _openai(url).with_raw_response.create(**_request(model, prompt)).text


def openai_last_chunk(url, model, prompt):
    return list(_openai(url).create(stream=True, **_request(model, prompt)))[-1]


def openai_final_completion(url, model, prompt):
    with _openai(url).stream(**_request(model, prompt)) as stream:
        return stream.get_final_completion()


def _langchain(url, model):
    from ulens_fast.langchain import ChatULens

    return ChatULens(model=model, base_url=url, api_key="none", extra_body=OPTIONS, **_SAMPLING)


def langchain_invoke(url, model, prompt):
    return _langchain(url, model).invoke(prompt)


def langchain_ainvoke(url, model, prompt):
    return asyncio.run(_langchain(url, model).ainvoke(prompt))


def langchain_stream(url, model, prompt):
    return functools.reduce(operator.add, _langchain(url, model).stream(prompt))


def _litellm(url, model, prompt, **options):
    import litellm

    litellm.disable_hf_tokenizer_download = True
    request = _request(f"openai/{model}", prompt)
    return litellm.completion(api_base=url, api_key="none", **request, **options)


def litellm_whole(url, model, prompt):
    return _litellm(url, model, prompt)


def litellm_chunk_builder(url, model, prompt):
    import litellm

    return litellm.stream_chunk_builder(list(_litellm(url, model, prompt, stream=True)))


WAYS = {
    way.__name__: way
    for way in (
        *(openai_whole, openai_json, openai_last_chunk, openai_final_completion),
        *(langchain_invoke, langchain_ainvoke, langchain_stream),
        *(litellm_whole, litellm_chunk_builder),
    )
}


def objects_received(url, model, prompt):
    """Each way's name -> the `ulens` object that the application found."""
    command = [ROOT / ".venv" / "bin" / "python", "-m", __name__, url, model, prompt]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | OFFLINE, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    print(json.dumps({name: ulens_of(way(*sys.argv[1:])) for name, way in WAYS.items()}))
