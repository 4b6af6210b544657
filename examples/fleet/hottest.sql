-- The functions that take most CPU time across all machines, and on how many of them.
SELECT s.function, s.module, round(sum(s.weight) / 1e9, 2) AS cpu_seconds, count(DISTINCT s.host) AS hosts
FROM samples s JOIN recordings r ON s.recording = r.recording
WHERE r.weight_unit = 'nanoseconds' AND s.time >= TIMESTAMP '2025-01-01 00:00:00'
GROUP BY s.function, s.module
ORDER BY cpu_seconds DESC
LIMIT 10;
