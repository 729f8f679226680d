"""Labelled examples: from files to the packed row of a batch. They are held in memory."""
