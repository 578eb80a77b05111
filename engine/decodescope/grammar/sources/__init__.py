"""Reads a grammar from where users keep it: files, pydantic classes and other tools' requests."""
