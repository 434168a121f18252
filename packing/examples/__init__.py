"""Reading users' files and pastes (`reading`), and tokenising and labelling them (`tokenizing`)."""
