mod anomalies;
mod runs;
