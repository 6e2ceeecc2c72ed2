"""The host side of a question: images, patches, the tokenizer, the chat template, the parser."""
