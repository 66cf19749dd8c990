"""A torch_geometric network classifies small graphs."""

import reporting
import torch
from torch_geometric.datasets import FakeDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN, global_mean_pool

EPOCHS = 60

graphs = FakeDataset(num_graphs=640, avg_num_nodes=40, avg_degree=4, num_classes=4, task="graph")
loader = DataLoader(graphs, batch_size=32, shuffle=True)
model = GCN(graphs.num_features, 64, num_layers=3, out_channels=4)
optimizer = torch.optim.Adam(model.parameters())
losses = []
with reporting.loop(lambda: len(losses) / (EPOCHS * len(loader))):
    for _ in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            scores = global_mean_pool(model(batch.x, batch.edge_index), batch.batch)
            loss = torch.nn.functional.cross_entropy(scores, batch.y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
reporting.report([losses, *model.parameters()], updates=len(losses))
