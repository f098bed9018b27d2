-- In the repository, reports/ and data/ lie beside nbs/. On the site they lie among the notebooks, so links between them lose a level.
local function moved(target)
  return (target:gsub("^%.%./([./]*reports/)", "%1"):gsub("^%.%./([./]*data/)", "%1"):gsub("^%.%./nbs/", "../"):gsub("README%.md$", "index.md"))
end

function Link(link)
  if link.target:match("^/?blob/") then
    return {} -- nbdev's link to a hosted repository. The source is on the page itself.
  end
  link.target = moved(link.target)
  return link
end

function Image(image)
  image.src = moved(image.src)
  return image
end
