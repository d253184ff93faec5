"""embed, rerank and classify on served models: choosing the model, spreading the work, and the replies."""
