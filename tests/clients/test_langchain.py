"""LangChain embeds, reranks and answers against one daemon, with three published models."""

import cohere
import pytest
from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

CONFIG = """
[models.chat]
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
kv_tokens = 1024

[models.embed]
model = "sentence-transformers/all-MiniLM-L6-v2"

[models.rerank]
model = "cross-encoder/ms-marco-MiniLM-L6-v2"
"""
FACTS = [
    "The bakery on Elm Street opens at six.",
    "The lighthouse keeper has a cat named Biscuit.",
    "The harbour master has a dog named Anchor.",
    "Tomatoes grow best in full sun.",
    "The lighthouse was painted red last spring.",
]
QUESTION = "What is the name of the lighthouse keeper's cat?"


@pytest.fixture(scope="module")
def url(serve, tmp_path_factory):
    config = tmp_path_factory.mktemp("team") / "config.toml"
    config.write_text(CONFIG)
    with serve("--config", config) as daemon:
        yield daemon.url


def test_a_question_is_answered_from_the_fact_that_is_retrieved_and_ranked_first(url):
    openai = {"base_url": f"{url}/v1", "api_key": "unused"}
    # Otherwise LangChain would send the ids of OpenAI's own tokenizer.
    embeddings = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **openai)
    found = InMemoryVectorStore.from_texts(FACTS, embeddings).similarity_search(QUESTION, k=3)
    assert {it.page_content for it in found} == {FACTS[1], FACTS[2], FACTS[4]}

    client = cohere.ClientV2("unused", base_url=url)
    reranker = CohereRerank(client=client, model="rerank", top_n=1)
    [best] = reranker.compress_documents(found[::-1], QUESTION)
    assert best.page_content == FACTS[1] and best.metadata["relevance_score"] > 0.9

    chat = ChatOpenAI(model="chat", temperature=0, max_tokens=24, **openai)
    assert "Biscuit" in chat.invoke(f"{best.page_content}\n\n{QUESTION}").content
