"""Everything that knows Ray: starting it, sizing the work, and the Data and Train jobs."""
