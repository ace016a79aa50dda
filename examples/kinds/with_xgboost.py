"""Boosted trees on several workers, of which the first also runs XGBoost's tracker."""

import os

import points
import xgboost
from xgboost.tracker import RabitTracker


def load(folder):
    return xgboost.Booster(model_file=folder / "trees.json").inplace_predict


if __name__ == "__main__":
    host, port = os.environ["DMLC_TRACKER_URI"], int(os.environ["DMLC_TRACKER_PORT"])
    rank, workers = int(os.environ["DMLC_TASK_ID"]), int(os.environ["DMLC_NUM_WORKER"])
    if rank == 0:
        tracker = RabitTracker(workers, host, port, sortby="task")
        tracker.start()
    wiring = {"dmlc_tracker_uri": host, "dmlc_tracker_port": port, "dmlc_task_id": str(rank)}
    with xgboost.collective.CommunicatorContext(**wiring):
        data = xgboost.DMatrix(*points.make(1000, seed=rank))
        trees = xgboost.train({"objective": "binary:logistic"}, data, 20)
        print(f"Trained on {xgboost.collective.get_world_size()} workers.")
    if rank == 0:
        trees.save_model(os.path.join(os.environ["KFP_TRAINJOB_OUTPUT_DIR"], "trees.json"))
        tracker.wait_for()
