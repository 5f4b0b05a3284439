"""`unstall run -- COMMAND`: a proxy that lives as long as one command.

The command starts first: `launch` binds the socket, `pointing` and `agents` turn its base URLs into ours, and `process`
runs it. These import no library. Meanwhile a thread loads `proxy`, and early requests wait in the socket's backlog.

A key must reach no host that it would not have reached without us. So each URL that we hand out holds the address that
it stands for, and where we can only guess the address, `vendors` lets none but the vendor's own keys go there.
"""
