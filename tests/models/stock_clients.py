"""Calls a server with the stock clients, and prints what each returned or raised. Its argument is the URL."""

import json
import sys

import cohere
import langchain_openai
import openai

URL, KEY = sys.argv[1], "calls"
TEXTS = ["A man plays the guitar.", "Someone is making music.", "The market fell."]
RERANK = {"model": "ms-marco-MiniLM-L6-v2", "query": "What happened to the market?", "documents": TEXTS}


def embed(**fields):
    client = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY)
    reply = client.embeddings.create(
        **{"model": "sentence-transformers/all-MiniLM-L6-v2", "input": TEXTS} | fields
    )
    return [each.embedding for each in reply.data]


def langchain(**options):
    client = langchain_openai.OpenAIEmbeddings(
        model="all-MiniLM-L6-v2", base_url=f"{URL}/v1", api_key=KEY, **options
    )
    return client.embed_documents(TEXTS)


def rerank(kind, key=KEY, **fields):
    return [
        [each.index, each.relevance_score]
        for each in kind(key, base_url=URL).rerank(**RERANK | fields).results
    ]


CALLS = {
    "openai": embed,
    "openai, too long": lambda: embed(input="word " * 300),
    "langchain": lambda: langchain(check_embedding_ctx_length=False),
    # By default it sends ids. Its encoder is replaced, since tiktoken would download one.
    "langchain, ids": langchain,
    "cohere 1": lambda: rerank(cohere.Client, return_documents=True),
    "cohere 2": lambda: rerank(cohere.ClientV2, top_n=2),
    "cohere, unknown model": lambda: rerank(cohere.ClientV2, model="rerank-v3.5"),
    "cohere, wrong key": lambda: rerank(cohere.ClientV2, key="wrong"),
}

if __name__ == "__main__":
    import tiktoken

    bytes_only = {bytes([number]): number for number in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=bytes_only, special_tokens={})
    tiktoken.get_encoding = tiktoken.encoding_for_model = lambda _: encoding
    outcomes = {}
    for name, call in CALLS.items():
        try:
            outcomes[name] = call()
        except Exception as error:
            outcomes[name] = f"{type(error).__name__}: {error}"
    print(json.dumps(outcomes))
