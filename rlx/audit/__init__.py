"""Tests of whether a bonus is potential-based: exact on a finite MDP, and otherwise sampled."""
