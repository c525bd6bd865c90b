"""The sources' claims, each an experiment that returns findings."""
