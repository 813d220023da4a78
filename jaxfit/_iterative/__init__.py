"""One objective, one loop and one derivative for every iterative fit."""
