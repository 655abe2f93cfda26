"""One schema for requests, and one way from it to token ids and sampling."""
