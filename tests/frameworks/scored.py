"""What the checkpoint of each of a trial's results gives as its model."""

from tune_sgd import load_model


def scored_models(trials, spec, creator, folder):
    """Yields each result with its model, while `folder` has its files. Restores after each."""
    trials.start(spec)
    is_done = False
    while not is_done:
        (row,) = trials.rows(1)
        is_done = row["done"]
        for _ in range(2):
            (folder / "checkpoint.pt").write_bytes(saved := trials.save())
            trials.session.read(lambda runner: runner.write_own_format(folder))
            yield row, load_model(folder, creator)
            trials.start(spec, saved)
