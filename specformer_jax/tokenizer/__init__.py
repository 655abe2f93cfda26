"""Prompts to token ids and back: chat templates, thinking and tool calls."""
