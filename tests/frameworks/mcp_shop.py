"""An MCP server on standard input and output, whose one tool never finds anything."""

from mcp.server import MCPServer

server = MCPServer("shop")


@server.tool()
def search(query: str) -> str:
    """Search the shop."""
    return "No results"


if __name__ == "__main__":
    server.run()
