"""Result tables, plots and progress output."""
