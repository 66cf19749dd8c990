"""skorch fits a classifier to a table, as scikit-learn would."""

import reporting
from sklearn.datasets import make_classification
from skorch import NeuralNetClassifier
from torch import nn

rows, labels = make_classification(80_000, 40, n_informative=20)
model = nn.Sequential(nn.Linear(40, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2), nn.Softmax(-1))
net = NeuralNetClassifier(model)
with reporting.loop(lambda: len(getattr(net, "history_", None) or []) / (net.max_epochs + 1)):
    net.fit(rows.astype("float32"), labels)
reporting.report(model.parameters(), updates=sum(net.history[:, "train_batch_count"]))
