-- Cycles through the raw HTTP requests in the files 0, 1, ... of the folder given as an argument.
local requests, sent = {}, 0

function init(arguments)
  while true do
    local file = io.open(arguments[1] .. "/" .. #requests, "rb")
    if not file then break end
    requests[#requests + 1] = file:read("*a")
    file:close()
  end
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

function done(summary)
  local errors = summary.errors
  print(summary.requests, summary.duration, errors.status + errors.connect + errors.read + errors.write)
end
