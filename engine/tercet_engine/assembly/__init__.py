"""The one place that wires a loaded model to its scheduler, runner, tasks and features."""
