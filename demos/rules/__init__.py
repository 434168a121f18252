"""Rules that a learner types: their language, the exercises that they solve, and the code that they become."""
