-- For wrk: sends each of $TOKENS in turn, pauses $PAUSE milliseconds, and ends with a line of JSON.

local requests, turn = {}, 0
local pause = tonumber(os.getenv("PAUSE"))

function init()
  for token in os.getenv("TOKENS"):gmatch("%S+") do
    table.insert(requests, wrk.format("GET", nil, { Authorization = "Bearer " .. token }))
  end
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end

if pause > 0 then
  function delay()
    return pause
  end
end

function done(summary, latency)
  local e = summary.errors
  local failed = e.connect + e.read + e.write + e.status + e.timeout
  local line = '{"requests": %d, "failed": %d, "seconds": %f, "p99": %f}'
  print(line:format(summary.requests, failed, summary.duration / 1e6, latency:percentile(99) / 1e6))
end
