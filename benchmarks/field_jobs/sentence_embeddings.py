"""sentence-transformers embeds a corpus, one file's worth at a time."""

import reporting
import texts
from sentence_transformers import SentenceTransformer
from transformers import BertModel

BertModel(texts.encoder_config()).save_pretrained("encoder")
texts.make_tokenizer().save_pretrained("encoder")
model = SentenceTransformer("encoder")
files = [texts.sentences(320) for _ in range(32)]
embeddings = []
with reporting.loop(lambda: len(embeddings) / len(files)):
    for sentences in files:
        embeddings.append(model.encode(sentences))
reporting.report(embeddings, batches=10 * len(files), files=len(files))
