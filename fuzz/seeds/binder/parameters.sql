SELECT :since::timestamp, '12:30', $x$:z$x$, a[1:2], `q`, "r", [s], E'\'' /* :c */ -- :y
FROM t WHERE id IN (:id, :id2);