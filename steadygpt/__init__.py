"""Plumbing for the steadygpt scripts. All of it is internal: the commands and their keys are the public interface."""

__version__ = "0.1.0"
