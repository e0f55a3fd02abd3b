"""Static embeddings in the Model2Vec format. Only `scorer` can be imported without the `semantic` extra."""
