"""Workers in the pods of the chart's Deployments, one in each."""
